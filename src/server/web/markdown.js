// Shows a growing Markdown text.
import { parseBlocks } from "./blocks.js";
import { copy, h, patch } from "./dom.js";
import { parseInlines } from "./inlines.js";

const inlinesOf = (block) => parseInlines(block.lines.join("\n"));

function describeCode({ lines, fence, language }) {
  const text = fence ? lines.join("\n") : lines.join("\n").trimEnd();
  const button = h("button", { class: "copy", "aria-label": "Copy the code" }, ["Copy"]);
  return h("div", { class: "code" }, [
    h("div", { class: "code-bar" }, [h("span", {}, [language]), button]),
    h("pre", { tabindex: 0 }, [h("code", {}, [text])]),
  ]);
}

function describeList({ items, first, loose }) {
  const inner = (block) =>
    block.type === "paragraph" && !loose ? inlinesOf(block) : describe(block);
  const children = items.map((item) => h("li", {}, item.children.flatMap(inner)));
  return first === null ? h("ul", {}, children) : h("ol", { start: first }, children);
}

function describeTable({ header, rows, alignments }) {
  const row = (tag, cells) => {
    const cell = (text, column) => h(tag, { class: alignments[column] }, parseInlines(text));
    return h("tr", {}, cells.map(cell));
  };
  const parts = [h("thead", {}, [row("th", header)])];
  if (rows.length > 0) parts.push(h("tbody", {}, rows.map((cells) => row("td", cells))));
  return h("div", { class: "table", tabindex: 0 }, [h("table", {}, parts)]);
}

function describe(block) {
  switch (block.type) {
    case "paragraph":
      return h("p", {}, inlinesOf(block));
    case "heading": // for screen readers, it ranks below the page's own
      return h(`h${block.level}`, { "aria-level": Math.min(6, block.level + 2) }, inlinesOf(block));
    case "quote":
      return h("blockquote", {}, block.children.map(describe));
    case "list":
      return describeList(block);
    case "code":
      return describeCode(block);
    case "table":
      return describeTable(block);
    default:
      return h("hr");
  }
}

export class MarkdownView {
  #element;
  #settled = 0; // the length of the text whose blocks can no longer change
  #lastSettled = null; // the last of their elements

  constructor(element) {
    this.#element = element;
    element.addEventListener("click", ({ target }) => {
      if (!target.matches(".copy")) return;
      copy(target.closest(".code").querySelector("code").textContent, target);
    });
  }

  // Each text must begin with the one before.
  show(text, growing) {
    // A line of signs alone waits: an item's dash would flash the line above as a heading.
    const lastLine = text.lastIndexOf("\n") + 1;
    const end = growing && /^[-=*_+#>|:`~\s]*$/.test(text.slice(lastLine)) ? lastLine : text.length;
    const blocks = parseBlocks(text.slice(this.#settled, end));
    const first = this.#lastSettled ? this.#lastSettled.nextSibling : this.#element.firstChild;
    patch(this.#element, blocks.map(describe), first);
    // The unfinished line may yet join the block before its own, so two stay open.
    if (blocks.length <= 2) return;
    this.#settled += blocks.at(-2).start;
    this.#lastSettled = this.#element.lastChild.previousSibling.previousSibling;
  }
}
