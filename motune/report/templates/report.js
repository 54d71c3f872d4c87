// Selecting a site shows its panel and marks the sites whose results flow into it. All else is static.
"use strict";

const nodes = new Map([...document.querySelectorAll(".node")].map((node) => [Number(node.dataset.site), node]));
const graph = document.getElementById("graph");
const MAX_LISTED = 8;
const STEPS = { ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1 };

function ancestors(id) {
  const found = new Set([id]);
  // A Set's iterator also visits what is added on the way.
  for (const site of found) {
    for (const source of nodes.get(site).dataset.reads.match(/\d+/g) ?? []) found.add(Number(source));
  }
  found.delete(id);
  return found;
}

function listRelated(related, place) {
  // The set has the nearest first.
  const ids = [...related];
  const buttons = ids.slice(0, MAX_LISTED).sort((a, b) => a - b).map((id) => {
    const button = document.createElement("button");
    button.textContent = button.dataset.pick = id;
    return button;
  });
  const rest = ids.length > MAX_LISTED ? `and ${ids.length - MAX_LISTED} more` : "";
  place.replaceChildren(...buttons.flatMap((button) => [button, " "]), ids.length ? rest : "none");
}

// An id of 0 clears the selection.
function select(id) {
  const related = id ? ancestors(id) : new Set();
  const isKept = (site) => !id || site === id || related.has(site);
  for (const [site, node] of nodes) {
    node.classList.toggle("faded", !isKept(site));
    node.setAttribute("aria-pressed", site === id);
    // The graph is one stop for Tab, however many sites it has.
    node.tabIndex = site === (id || 1) ? 0 : -1;
    document.getElementById(`site-${site}`).hidden = site !== id;
  }
  for (const wire of graph.querySelectorAll(".wire")) {
    wire.classList.toggle("faded", !isKept(Number(wire.dataset.target)));
  }
  document.getElementById("hint").hidden = Boolean(id);
  if (id) listRelated(related, document.querySelector(`#site-${id} .related`));
}

function visit(id) {
  select(id);
  nodes.get(id).focus({ preventScroll: true });
  nodes.get(id).scrollIntoView({ block: "nearest", inline: "nearest" });
}

if (graph) {
  document.addEventListener("click", ({ target }) => {
    const picked = target.closest("[data-site], [data-pick]");
    if (picked) visit(Number(picked.dataset.site ?? picked.dataset.pick));
    else if (target.closest(".canvas")) select(0);
  });
  graph.addEventListener("keydown", (event) => {
    const id = Number(event.target.dataset.site);
    const next = { Enter: id, " ": id, Home: 1, End: nodes.size }[event.key] ?? id + STEPS[event.key];
    if (event.key === "Escape") select(0);
    if (nodes.has(next) && !(event.altKey || event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      visit(next);
    }
  });
  select(0);
}
