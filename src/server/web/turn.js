// A question and its reply.
import { streamChat } from "./api.js";
import { $, announce, copy, h, patch } from "./dom.js";
import { counted, duration, percent, rate, whole } from "./format.js";
import { MarkdownView } from "./markdown.js";

// After drawing, the page rests so many times as long, so that a huge block cannot freeze it.
const REST = 4;
// A reply that came faster than this came in a burst, whose spread says nothing of its speed.
const BURST_MS = 100;

function explain(error) {
  const sentence = error.message.replace(/^./, (first) => first.toUpperCase()).replace(/\.?$/, ".");
  const full = error.code === "context_length_exceeded";
  return full ? `${sentence} Shorten it, or start a new chat.` : sentence;
}

export class Turn {
  element = $("turn").content.firstElementChild.cloneNode(true);
  #part = (name) => this.element.querySelector(`.${name}`);
  #views = {
    thinking: new MarkdownView(this.#part("thoughts")),
    answer: new MarkdownView(this.#part("answer")),
  };
  #thinking = "";
  #answer = "";
  #times = {}; // sent, first and last text, and the first of the answer
  #end = {}; // the stream's last figures
  #running = true;
  #drawing = false;
  #restUntil = 0;
  #change;

  // `change` gets each function that makes the turn grow, and calls it.
  constructor(question, change) {
    this.question = question;
    this.#change = change;
    this.#part("question").textContent = question;
    this.#part("thinking").addEventListener("toggle", () => this.#draw());
    this.#part("copy-answer").addEventListener("click", ({ target }) => copy(this.#answer, target));
  }

  // What later requests repeat: nothing if no answer came. The cache needs the thinking too.
  get messages() {
    if (this.#answer === "") return [];
    const reply = { role: "assistant", content: this.#answer };
    if (this.#thinking !== "") reply.reasoning_content = this.#thinking;
    return [{ role: "user", content: this.question }, reply];
  }

  // Gives the error that ended the reply, if one did.
  async run(fields, signal) {
    let failure = null;
    this.#times.sent = performance.now();
    try {
      for await (const chunk of streamChat(fields, signal)) this.#take(chunk);
    } catch (error) {
      if (!signal.aborted) failure = error;
    }
    this.#running = false;
    this.#change(() => this.#finish(failure));
    return failure;
  }

  #take({ choices: [choice], usage, draft }) {
    if (usage) Object.assign(this.#end, { usage, draft });
    this.#end.reason ??= choice?.finish_reason;
    const { reasoning_content: thinking, content: answer } = choice?.delta ?? {};
    if (!thinking && !answer) return;
    this.#thinking += thinking ?? "";
    this.#answer += answer ?? "";
    this.#times.last = performance.now();
    this.#times.first ??= this.#times.last;
    if (answer) this.#times.answer ??= this.#times.last;
    this.#drawSoon();
  }

  #drawSoon() {
    if (this.#drawing) return;
    this.#drawing = true;
    const frame = () => {
      const start = performance.now();
      if (start < this.#restUntil) return requestAnimationFrame(frame);
      this.#drawing = false;
      this.#change(() => this.#draw());
      this.#restUntil = performance.now() + REST * (performance.now() - start);
    };
    requestAnimationFrame(frame);
  }

  #draw() {
    const { first, last, answer } = this.#times;
    const fold = this.#part("thinking");
    const active = this.#running && this.#answer === "";
    fold.hidden = this.#thinking.trim() === "";
    fold.classList.toggle("active", active);
    const label = active ? "Thinking" : `Thought for ${duration((answer ?? last) - first)}`;
    patch(fold.querySelector("summary"), [label]);
    if (fold.open) this.#views.thinking.show(this.#thinking, active);
    this.#views.answer.show(this.#answer, this.#running);
    this.#part("waiting").hidden = !active || !fold.hidden;
  }

  #finish(failure) {
    this.#draw();
    const facts = failure ? [] : this.#facts();
    const items = facts.map((fact) => h("li", {}, [fact]));
    patch(this.#part("facts"), items);
    this.#part("copy-answer").hidden = this.#answer === "";
    this.#part("reply-end").hidden = false;
    this.#part("reply").removeAttribute("aria-busy");
    if (failure) {
      Object.assign(this.#part("error"), { hidden: false, textContent: explain(failure) });
    } else {
      announce(this.#end.usage ? this.#part("answer").innerText : "Stopped.");
    }
  }

  #facts() {
    const { usage, draft, reason } = this.#end;
    if (!usage) return ["Stopped"];
    const { sent, first = performance.now(), last = first } = this.#times;
    const tokens = usage.completion_tokens;
    const speed = last - first > BURST_MS ? (tokens - 1) / (last - first) : tokens / (last - sent);
    const cached = usage.prompt_tokens_details.cached_tokens;
    return [
      reason === "length" && "Cut off: the context is full",
      `${rate(1000 * speed)} tokens/s`,
      counted(tokens, "token"),
      `first after ${duration(first - sent)}`,
      `${whole(cached)} of ${whole(usage.prompt_tokens)} cached`,
      draft.drafted_tokens > 0 &&
        `${percent(draft.accepted_tokens, draft.drafted_tokens)} accepted`,
    ].filter(Boolean);
  }
}
