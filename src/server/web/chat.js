// The conversation, and the box in which the user writes.
import { $ } from "./dom.js";
import { requestFields } from "./settings.js";
import { Turn } from "./turn.js";

const scroller = $("conversation");
const box = $("message");
const touch = matchMedia("(pointer: coarse)");
let turns = [];
let running = null; // the AbortController of the reply that is being written
let onKeyNeeded;

// Keeps the end in view, unless the user has scrolled away from it.
function follow(change) {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 3;
  change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
}

function refresh() {
  $("welcome").hidden = turns.length > 0;
  $("send").classList.toggle("stop", running !== null);
  $("send").setAttribute("aria-label", running ? "Stop" : "Send");
  $("send").setAttribute("aria-disabled", !running && box.value.trim() === "");
  follow(() => {
    box.style.height = "auto";
    box.style.height = `${box.scrollHeight}px`;
  });
}

// On a phone, the focus would bring up the keyboard.
function focusBox() {
  if (!touch.matches) box.focus();
}

async function ask(question) {
  const messages = [...turns.flatMap((turn) => turn.messages), { role: "user", content: question }];
  const turn = new Turn(question, follow);
  const controller = new AbortController();
  turns.push(turn);
  running = controller;
  $("turns").append(turn.element);
  refresh();
  scroller.scrollTop = scroller.scrollHeight;
  const failure = await turn.run(requestFields(messages), controller.signal);
  if (running === controller) running = null;
  refresh();
  if (failure?.status === 401) onKeyNeeded();
}

function send() {
  const question = box.value;
  if (running || question.trim() === "") return;
  box.value = "";
  ask(question);
}

function retry() {
  const turn = turns.pop();
  turn.element.remove();
  ask(turn.question);
  focusBox();
}

export function newChat() {
  running?.abort();
  running = null;
  turns = [];
  $("turns").replaceChildren();
  refresh();
  focusBox();
}

export function startChat(keyNeeded) {
  onKeyNeeded = keyNeeded;
  $("send").addEventListener("click", () => (running ? running.abort() : send()));
  $("turns").addEventListener("click", ({ target }) => target.matches(".retry") && retry());
  box.addEventListener("input", refresh);
  box.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || touch.matches) return;
    event.preventDefault();
    send();
  });
  document.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    if (!document.querySelector("dialog[open]")) running?.abort();
  });
  refresh();
  focusBox();
}
