// Markdown's blocks, as CommonMark has them, with GitHub's tables and without HTML or references.
// A line is scanned a few times for each container that holds it, and their depth is bounded.

const MAX_DEPTH = 16; // of quotes and lists; deeper markers are text
const MAX_COLUMNS = 64;

const QUOTE = /^ {0,3}>[ \t]?/;
const ITEM = /^ {0,3}(?:([-+*])|(\d{1,9})([.)]))(?=[ \t]|$)/;
const FENCE = /^( {0,3})(`{3,}|~{3,})/;
const HEADING = /^ {0,3}(#{1,6})(?:[ \t]|$)/;
const UNDERLINE = /^ {0,3}(?:(=+)|-+)[ \t]*$/;

const isBlank = (line) => line.trim() === "";
const isRule = (line) => /^(?:-{3,}|\*{3,}|_{3,})$/.test(line.replace(/[ \t]/g, ""));

function indentOf(line) {
  let columns = 0;
  for (let i = 0; line[i] === " " || line[i] === "\t"; i++) {
    columns += line[i] === " " ? 1 : 4 - (columns % 4);
  }
  return columns;
}

// Removes up to so many columns of indentation. Tabs beyond them stay, for the sake of code.
function dedent(line, wanted) {
  let columns = 0;
  let i = 0;
  for (; columns < wanted && (line[i] === " " || line[i] === "\t"); i++) {
    columns += line[i] === " " ? 1 : 4 - (columns % 4);
  }
  return " ".repeat(Math.max(0, columns - wanted)) + line.slice(i);
}

function cellsOf(line) {
  const cells = line.trim().split(/(?<!\\)\|/);
  if (cells[0] === "") cells.shift();
  if (cells.at(-1) === "") cells.pop();
  return cells.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

// The columns' alignments, if the line is what stands under a table's header.
function alignmentsOf(line, header) {
  if (!/^[-:| \t]+$/.test(line) || !header.includes("|")) return null;
  const cells = cellsOf(line);
  if (cells.length === 0 || cells.length > MAX_COLUMNS) return null;
  if (!cells.every((cell) => /^:?-+:?$/.test(cell))) return null;
  if (cells.length !== cellsOf(header).length) return null;
  return cells.map((cell) => (!cell.endsWith(":") ? "" : cell[0] === ":" ? "center" : "right"));
}

class Parser {
  root = { type: "root", children: [] };
  open = [this.root]; // the quotes and items around the last line
  leaf = null; // the paragraph, table or code that may take more lines
  depth = 1; // how many of `open` the present line has continued
  gap = Infinity; // after a blank line, the index in `open` from which it separates blocks
  offset = 0; // of the present line
  previousOffset = 0;

  read(line) {
    let rest = this.continueContainers(line);
    if (this.continueCode(rest)) return;
    for (let inner; (inner = this.openContainer(rest)) !== null; ) rest = inner;
    if (isBlank(rest)) {
      this.close();
      const fresh = this.open.at(-1).start === this.offset;
      this.gap = fresh ? Infinity : this.open.findLastIndex((block) => block.type !== "item");
    } else {
      this.readLeaf(rest);
      this.gap = Infinity;
    }
  }

  // The leaf, unless the line has left one of its containers.
  get heldLeaf() {
    return this.depth === this.open.length ? this.leaf : null;
  }

  close() {
    this.open.length = this.depth;
    this.leaf = null;
  }

  add(block) {
    this.close();
    const parent = this.open.at(-1);
    const spaced = parent.children.length > 0 && this.depth > this.gap;
    if (parent.list && spaced) parent.list.loose = true;
    block.start ??= this.offset;
    parent.children.push(block);
    return block;
  }

  continueContainers(line) {
    for (this.depth = 1; this.depth < this.open.length; this.depth++) {
      const block = this.open[this.depth];
      if (block.type === "quote") {
        if (!QUOTE.test(line)) break;
        line = line.replace(QUOTE, "");
      } else {
        if (isBlank(line) ? block.children.length === 0 : indentOf(line) < block.indent) break;
        line = dedent(line, block.indent);
      }
    }
    return line;
  }

  continueCode(line) {
    const code = this.heldLeaf;
    if (code?.type !== "code") return false;
    if (!code.fence) {
      if (!isBlank(line) && indentOf(line) < 4) return false;
    } else if (FENCE.exec(line)?.[2].startsWith(code.fence) && isBlank(line.replace(FENCE, ""))) {
      this.leaf = null;
      return true;
    }
    code.lines.push(dedent(line, code.indent));
    return true;
  }

  // Gives the line without the marker, or null if it has none.
  openContainer(line) {
    if (this.depth > MAX_DEPTH) return null;
    if (QUOTE.test(line)) {
      const quote = this.add({ type: "quote", children: [] });
      this.depth = this.open.push(quote);
      return line.replace(QUOTE, "");
    }
    const match = ITEM.exec(line);
    if (!match || isRule(line)) return null;
    const [marker, bullet, number, delimiter] = match;
    const rest = line.slice(marker.length);
    const first = number === undefined ? null : Number(number);
    if (this.heldLeaf?.type === "paragraph" && (isBlank(rest) || (first ?? 1) !== 1)) return null;

    this.close();
    const sign = bullet ?? delimiter;
    let list = this.open.at(-1).children.at(-1);
    if (list?.sign !== sign) list = this.add({ type: "list", sign, first, items: [] });
    else if (this.depth > this.gap) list.loose = true;
    const spaces = isBlank(rest) || indentOf(rest) > 4 ? 1 : indentOf(rest);
    const indent = marker.length + spaces;
    const item = { type: "item", list, indent, start: this.offset, children: [] };
    list.items.push(item);
    this.depth = this.open.push(item);
    return dedent(rest, spaces);
  }

  readLeaf(line) {
    if (indentOf(line) < 4) {
      if (this.convertParagraph(line) || this.openMarkedLeaf(line)) return;
    } else if (this.leaf?.type !== "paragraph") {
      this.leaf = this.add({ type: "code", language: "", indent: 4, lines: [dedent(line, 4)] });
      return;
    }
    if (this.heldLeaf?.type === "table") {
      this.leaf.rows.push(cellsOf(line).slice(0, this.leaf.alignments.length));
    } else if (this.leaf?.type === "paragraph") {
      this.leaf.lines.push(line.trim()); // also if the line lacks its containers' markers
      this.leaf.endsIndented = indentOf(line) >= 4;
    } else {
      this.leaf = this.add({ type: "paragraph", lines: [line.trim()] });
    }
  }

  // A line of dashes makes a heading or a table of what stands above it.
  convertParagraph(line) {
    const paragraph = this.heldLeaf;
    if (paragraph?.type !== "paragraph") return false;
    const underline = UNDERLINE.exec(line);
    if (underline) {
      Object.assign(paragraph, { type: "heading", level: underline[1] ? 1 : 2 });
      this.leaf = null;
      return true;
    }
    const alignments = alignmentsOf(line, paragraph.lines.at(-1));
    if (!alignments || paragraph.endsIndented) return false;
    const header = cellsOf(paragraph.lines.pop());
    if (paragraph.lines.length === 0) this.open.at(-1).children.pop();
    const start = this.previousOffset;
    this.leaf = this.add({ type: "table", start, alignments, header, rows: [] });
    return true;
  }

  openMarkedLeaf(line) {
    const fence = FENCE.exec(line);
    const heading = HEADING.exec(line);
    const rest = line.slice((fence ?? heading)?.[0].length).trim();
    if (fence && !(fence[2][0] === "`" && rest.includes("`"))) {
      const [language] = rest.split(/\s/, 1);
      const indent = fence[1].length;
      this.leaf = this.add({ type: "code", language, fence: fence[2], indent, lines: [] });
    } else if (heading) {
      const text = rest.replace(/(?:^|[ \t])#+$/, "").trim();
      this.add({ type: "heading", level: heading[1].length, lines: [text] });
    } else if (isRule(line)) {
      this.add({ type: "rule" });
    } else {
      return false;
    }
    return true;
  }
}

// The outermost blocks of a text. Each has `start`, the offset of its first line.
export function parseBlocks(text) {
  const parser = new Parser();
  const lines = text.split("\n");
  if (lines.at(-1) === "") lines.pop();
  for (const line of lines) {
    parser.read(line.replace(/\r$/, ""));
    parser.previousOffset = parser.offset;
    parser.offset += line.length + 1;
  }
  return parser.root.children;
}
