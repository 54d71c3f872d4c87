// DOM helpers that all the scripts of the HTML report share. `report.html` joins those into one script, this file
// first. A child that is a string becomes a text node, so the user's text is never read as markup.

const byId = (id) => document.getElementById(id);

// Sets an element's attributes, appends its children, and returns it. Undefined attributes and empty children are
// skipped.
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

// Splits a text into children that let the line break after a dot or a slash, unless a digit follows.
const breakable = (text) => text.split(/(?<=[./])(?=\D)/).flatMap((piece) => [piece, html("wbr")]);

// Says something to a screen reader.
function announce(text) {
  byId("status").textContent = text;
}

// Copies an element's text. It uses `execCommand`, since the Clipboard API is blocked in a notebook's sandboxed frame.
function copyText(element) {
  getSelection().selectAllChildren(element);
  announce(document.execCommand("copy") ? "Copied" : "Press Ctrl+C to copy");
}

