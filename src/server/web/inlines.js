// Markdown within a block: code, emphasis and links. Every line end is a break, as in a chat.
// It takes one pass, and no pattern can scan the same text from many starts.
import { h } from "./dom.js";

// These bound the search for an opener, and the depth of the result.
const MAX_OPENERS = 16;
const MAX_RUN = 6;

const SPECIAL = new RegExp(
  [
    /\\?\n/,
    /\\[!-/:-@[-`{-~]/,
    /&#?\w{1,8};/,
    /`+|\*+|_+|~+|!?\[|\]/,
    /<(?:https?:\/\/|mailto:)[^\s<>]+>/,
    /\bhttps?:\/\/(?:[^\s<>()[\]`*"]|\([^\s<>()]*\))+/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
const TARGET =
  /\( ?(?:<([^<>\n]*)>|((?:[^\s()\\]|\\\S|\([^\s()\\]*\))+))(?: +(?:"[^"]*"|'[^']*'))? ?\)/y;
const ENTITIES = new Map(
  Object.entries({ amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", nbsp: "\xa0", copy: "©" }),
);

function decodeEntity(source) {
  const name = source.slice(1, -1);
  if (!/^#(?:\d+|x[\da-f]+)$/i.test(name)) return ENTITIES.get(name) ?? source;
  const code = Number(`0${name.slice(1)}`);
  return code > 0 && code <= 0x10ffff ? String.fromCodePoint(code) : "\ufffd";
}

// Null unless the address leads to the web or to mail. A relative one would call this server.
function linkAttributes(address) {
  if (!/^(?:https?:\/\/|mailto:)/i.test(address) || !URL.canParse(address)) return null;
  return { href: new URL(address).href, target: "_blank", rel: "noopener noreferrer" };
}

// A run of *, _ or ~, which may open or close by CommonMark's rules on its neighbours.
function delimiter(run, before = " ", after = " ") {
  if (run.length > MAX_RUN || (run[0] === "~" && run.length !== 2)) return run;
  const rank = (letter) => (/\s/.test(letter) ? 0 : /[\p{P}\p{S}]/u.test(letter) ? 1 : 2);
  const [left, right] = [rank(before), rank(after)];
  const inWord = run[0] === "_" && left === 2 && right === 2;
  const opens = right > 0 && right >= left && !inWord;
  const closes = left > 0 && left >= right && !inWord;
  return { sign: run[0], length: run.length, left: run.length, opens, closes };
}

function canPair(opener, closer) {
  if (opener.sign !== closer.sign) return false;
  if (!opener.closes && !closer.opens) return true;
  return (opener.length + closer.length) % 3 !== 0 || opener.length % 3 === 0;
}

// Turns what is left of delimiters into text, and joins neighbouring texts.
function settle(tokens) {
  const nodes = [];
  for (const token of tokens) {
    const node = token.sign ? token.sign.repeat(token.left) : token;
    const joins = typeof node === "string" && typeof nodes.at(-1) === "string";
    if (node !== "") nodes.push(joins ? nodes.pop() + node : node);
  }
  return nodes;
}

function emphasise(tokens) {
  const out = [];
  const openers = []; // indexes into `out`
  for (const token of tokens) {
    while (token.closes && token.left > 0) {
      const found = openers.findLastIndex((index) => canPair(out[index], token));
      if (found < 0) break;
      const opener = out[openers[found]];
      const used = Math.min(2, opener.left, token.left);
      const tag = token.sign === "~" ? "s" : used === 2 ? "strong" : "em";
      const inner = settle(out.splice(openers[found] + 1));
      out.push(h(tag, {}, inner));
      opener.left -= used;
      token.left -= used;
      openers.length = opener.left > 0 ? found + 1 : found;
    }
    if (token.opens && token.left > 0 && openers.push(out.length) > MAX_OPENERS) openers.shift();
    out.push(token);
  }
  return settle(out);
}

// Gives a function that finds the next run of so many backticks. Its starts must not decrease.
function backtickFinder(text) {
  const runs = new Map();
  for (const { 0: run, index } of [...text.matchAll(/`+/g)].reverse()) {
    if (!runs.has(run.length)) runs.set(run.length, []);
    runs.get(run.length).push(index);
  }
  return (length, start) => {
    const places = runs.get(length) ?? [];
    while (places.at(-1) < start) places.pop();
    return places.at(-1);
  };
}

class Parser {
  tokens = [];
  brackets = []; // indexes into `tokens`
  at = 0;

  constructor(text) {
    this.text = text;
    this.findBackticks = backtickFinder(text);
  }

  parse() {
    for (;;) {
      SPECIAL.lastIndex = this.at;
      const match = SPECIAL.exec(this.text);
      this.tokens.push(this.text.slice(this.at, match?.index));
      if (!match) return emphasise(this.tokens);
      this.at = SPECIAL.lastIndex;
      const token = this.read(match[0], match.index);
      this.tokens.push(token ?? match[0]);
    }
  }

  // Gives nothing if the source stays text.
  read(source, start) {
    if (source.endsWith("\n")) return h("br");
    switch (source[0]) {
      case "\\":
        return source[1];
      case "&":
        return decodeEntity(source);
      case "`":
        return this.code(source.length);
      case "!":
      case "[":
        this.brackets.push(this.tokens.length);
        return null;
      case "]":
        return this.link();
      case "<":
        return this.address(source.slice(1, -1));
      case "h":
        while (".,:;!?'_~".includes(this.text[this.at - 1])) this.at--;
        return this.address(this.text.slice(start, this.at)) ?? this.text.slice(start, this.at);
      default:
        return delimiter(source, this.text[start - 1], this.text[this.at]);
    }
  }

  code(length) {
    const end = this.findBackticks(length, this.at);
    if (end === undefined) return null;
    const code = this.text.slice(this.at, end).replaceAll("\n", " ");
    this.at = end + length;
    const padded = code.startsWith(" ") && code.endsWith(" ") && code.trim() !== "";
    return h("code", {}, [padded ? code.slice(1, -1) : code]);
  }

  // Within brackets it may be a link's text, and links do not nest.
  address(address) {
    const attributes = this.brackets.length === 0 && linkAttributes(address);
    return attributes ? h("a", attributes, [address]) : null;
  }

  // An image becomes a link to it, so that nothing is fetched without a click.
  link() {
    const start = this.brackets.pop();
    TARGET.lastIndex = this.at;
    const target = start !== undefined && TARGET.exec(this.text);
    if (!target) return null;
    const address = (target[1] ?? target[2]).replace(/\\(\W|_)|&amp;/g, (_, sign) => sign ?? "&");
    const attributes = linkAttributes(address);
    if (!attributes) return null;
    this.at = TARGET.lastIndex;
    this.brackets = [];
    const label = this.tokens.splice(start + 1);
    if (this.tokens.pop() === "![") label.unshift(label.join("") === "" ? "Image" : "Image: ");
    return h("a", attributes, emphasise(label));
  }
}

export const parseInlines = (text) => new Parser(text).parse();
