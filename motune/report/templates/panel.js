// Builds the HTML report's side panel for the selected site (one matrix product): its source, why it has its precision
// level, the sites that it is connected to, and a pin to copy, which is the option that fixes its level when tuning.

const panel = (() => {
  const element = byId("panel");
  const FEW_LINKS = 12;

  // Returns buttons that select these sites. A long list starts collapsed.
  function links(ids, selected) {
    const link = (id) =>
      html("button", { "data-site": id, title: sites.get(id).name, "aria-current": id === selected }, String(id));
    const list = () => html("div", { class: "links" }, ids.map(link));
    if (ids.length <= FEW_LINKS) return ids.length ? list() : "none";
    // A long list is built only when it is opened.
    const details = html("details", {}, html("summary", {}, `${ids.length} sites`));
    details.addEventListener("toggle", () => details.append(list()), { once: true });
    return details;
  }

  // Returns the lists of the sites up and down the data flow, and of this site's counterparts in repeated blocks.
  function related(id, { reads, readers, copies }) {
    const rows = [
      ["reads", "Reads directly", reads],
      ["readers", "Read by", readers],
      ["ancestors", "Further upstream", furtherAncestors(id)],
      ...(copies.length > 1 ? [["copies", "In each copy", copies]] : []),
    ];
    const row = ([kind, label, ids]) => [html("dt", {}, label), html("dd", { class: kind }, links(ids, id))];
    return html("dl", { class: "facts" }, rows.flatMap(row));
  }

  // Returns the Python argument and the command-line flag that pin a site to a level, each with a Copy button.
  function pinTexts(id, level) {
    return data.levels[level].pins.map((pattern) => {
      const text = pattern.replace("{site}", id);
      const copy = html("button", { "data-copy": "", "aria-label": `Copy ${text}` }, "Copy");
      return html("p", { class: "copy" }, html("code", {}, text), copy);
    });
  }

  // Returns the table of each level's time and errors, and the pin for the level whose radio button is checked.
  function levels(id, { candidates, levels: [[chosen]] }) {
    const pins = html("div", { class: "pins" }, pinTexts(id, chosen));
    const row = ({ level, figures }) => {
      const radio = html("input", { type: "radio", name: "pin", checked: level === chosen ? "" : undefined });
      radio.addEventListener("change", () => pins.replaceChildren(...pinTexts(id, level)));
      const cells = figures.map((figure) => html("td", { class: "n" }, figure));
      return html("tr", { "aria-current": level === chosen }, html("td", {}, html("label", {}, radio, chip(level))), cells);
    };
    const titles = ["Time", "Own error", "At output"].map((title) => html("th", { class: "n" }, title));
    const table = html("table", {}, html("tr", {}, html("th", {}, "Level"), titles), candidates.map(row));
    return [html("h3", {}, "Pin a level"), candidates.length > 0 && table, pins];
  }

  // Fills the panel for a site, or hides it if the id is null.
  function show(id) {
    element.hidden = !id;
    if (!id) return element.replaceChildren();
    const site = sites.get(id);
    const close = html("button", { id: "close", "aria-label": "Close the panel" }, "✕");
    element.replaceChildren();
    filled(element, {}, [
      html("div", { class: "title" }, html("h2", { id: "panel-title" }, breakable(`Site ${id}: ${site.name}`)), close),
      site.source && html("pre", {}, breakable(site.source)),
      html("dl", { class: "facts" }, site.facts.flatMap(([label, text]) => [html("dt", {}, label), html("dd", {}, breakable(text))])),
      html("h3", {}, "Related sites"),
      related(id, site),
      levels(id, site),
    ]);
    element.scrollTop = 0;
  }

  return { element, show };
})();

