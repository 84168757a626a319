// Starts the page's parts, and asks for a key when the server wants one.
import { hasKey, request, setKey } from "./api.js";
import { newChat, startChat } from "./chat.js";
import { $ } from "./dom.js";
import { whole } from "./format.js";
import { watch } from "./live.js";
import { startSettings } from "./settings.js";

let refused = true; // until the server has been asked

function askForKey() {
  refused = true;
  $("key-error").hidden = !hasKey();
  if (!$("unlock").open) $("unlock").showModal();
  $("key").select();
}

function watchServer() {
  if (!refused) watch(askForKey);
}

async function connect() {
  try {
    const [model] = (await (await request("v1/models")).json()).data;
    document.title = `${model.id} · Lockstep`;
    $("model").textContent = model.id;
    $("about").textContent = `${model.id}, with a context of ${whole(model.max_model_len)} tokens.`;
  } catch (error) {
    if (error.status === 401) return askForKey();
    $("about").textContent = `The model is unknown: ${error.message}.`;
  }
  refused = false;
  $("unlock").close();
  watchServer();
}

// On a narrow screen the live view takes the conversation's place.
function showLive(shown) {
  document.body.classList.toggle("show-live", shown);
  $("toggle-live").setAttribute("aria-pressed", shown);
  watchServer();
}

$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey($("key").value.trim());
  connect();
});
$("toggle-live").addEventListener("click", () => showLive(!document.body.matches(".show-live")));
$("new-chat").addEventListener("click", () => {
  showLive(false);
  newChat();
});
document.addEventListener("visibilitychange", watchServer);
window.addEventListener("resize", watchServer);

startSettings();
startChat(askForKey);
connect();
