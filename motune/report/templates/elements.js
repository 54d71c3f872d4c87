// Builds elements. A child that is a string becomes a text node, so the user's text is never read as markup.

const byId = (id) => document.getElementById(id);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child || child === 0));
  return element;
}

const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// The text, with a chance to break the line after each dot and slash.
const breakable = (text) => text.split(/(?<=[./])(?=\D)/).flatMap((piece) => [piece, html("wbr")]);

// Says something to a screen reader.
function announce(text) {
  byId("status").textContent = text;
}

// The clipboard's newer interface is closed to a notebook's sandboxed frame.
function copyText(element) {
  getSelection().selectAllChildren(element);
  announce(document.execCommand("copy") ? "Copied" : "Press Ctrl+C to copy");
}

