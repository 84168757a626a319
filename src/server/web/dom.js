// Elements are described as data and built node by node, so no string is ever parsed as HTML.

export const $ = (id) => document.getElementById(id);

// A child is such a description, or a string.
export const h = (tag, attributes = {}, children = []) => ({ tag, attributes, children });

const kinds = new WeakMap(); // of the elements that were built here
const kindOf = (node) => node.tag + JSON.stringify(node.attributes);

export function build(node) {
  if (typeof node === "string") return document.createTextNode(node);
  const element = document.createElement(node.tag);
  for (const [name, value] of Object.entries(node.attributes)) element.setAttribute(name, value);
  for (const child of node.children) element.append(build(child));
  kinds.set(element, kindOf(node));
  return element;
}

// Makes the children from `old` on match `nodes`. What is unchanged stays in place, and with it
// the selection, the focus and scroll positions.
export function patch(parent, nodes, old = parent.firstChild) {
  for (const node of nodes) {
    const next = old?.nextSibling;
    if (!old) {
      parent.append(build(node));
    } else if (typeof node === "string" && old instanceof Text && node.startsWith(old.data)) {
      if (node.length > old.length) old.appendData(node.slice(old.length));
    } else if (typeof node !== "string" && kinds.get(old) === kindOf(node)) {
      patch(old, node.children);
    } else {
      old.replaceWith(build(node));
    }
    old = next;
  }
  while (old) {
    const next = old.nextSibling;
    old.remove();
    old = next;
  }
}

// For screen readers only.
export function announce(text) {
  $("announcer").replaceChildren(build(h("p", {}, [text])));
}

export async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Over plain HTTP, only a page on this machine has navigator.clipboard.
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    const copied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    if (!copied) return announce("The browser refused to copy.");
  }
  announce("Copied.");
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), 1500);
}
