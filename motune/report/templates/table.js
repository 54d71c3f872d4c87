// Builds the HTML report's table of sites (matrix products), which the reader can sort and filter. It starts with the
// slowest few, and grows on request. A row's `time` and `error` are each a pair of a text and a share from 0 to 1.

const table = (() => {
  const body = document.querySelector("#table tbody");
  const headers = [...document.querySelectorAll("#table th")];
  const [FIRST_ROWS, MORE_ROWS] = [12, 36];
  const levels = Object.keys(data.levels);
  const { compare } = new Intl.Collator("en", { numeric: true });
  const ORDERS = {
    id: (a, b) => a.ids[0] - b.ids[0],
    name: (a, b) => compare(a.name, b.name),
    level: (a, b) => levels.indexOf(a.levels[0][0]) - levels.indexOf(b.levels[0][0]),
    time: (a, b) => a.time[1] - b.time[1],
    error: (a, b) => a.error[1] - b.error[1],
  };
  let [key, direction, limit, selected] = ["time", -1, FIRST_ROWS, null];
  let shown = [];

  // Returns a bar for a share, scaled so that `most` fills it, and its text. `behind` is a paler bar under it.
  function meter([text, share], most, behind = 0) {
    const bar = (length, kind) => html("i", { class: kind, style: `width:${(100 * length) / (most || 1)}%` });
    return html("div", { class: "meter" }, html("span", { class: "track" }, bar(behind, "behind"), bar(share)), text);
  }

  // Builds a row. `longest` and `worst` are the shares that fill its time bar and its error bar.
  function row({ ids, name, code, shape, levels, tags, time, full, error }, longest, worst) {
    const label = ids.length > 1 ? `${ids[0]} +${ids.length - 1}` : String(ids[0]);
    const details = html("span", { class: "note" }, shape, code && " · ", code && html("code", {}, code));
    return html(
      "tr",
      { "data-site": ids[0] },
      html("td", {}, html("button", { "aria-label": `Site ${label}` }, label)),
      html("td", { class: "name" }, html("span", {}, breakable(name)), tags.flatMap((text) => [" ", tag(text)]), details),
      html("td", {}, levels.flatMap(([level, count]) => [chip(level, count), " "])),
      html("td", {}, meter(time, longest, full)),
      html("td", { class: "error" }, meter(error, worst)),
    );
  }

  // Filters, sorts and redraws the rows. The first `kept` are known to be unchanged, and stay in the document.
  function draw(kept = 0) {
    const all = byId("fold").checked ? data.folded : data.sites;
    const matches = new Set(findSites(byId("filter").value.trim()));
    const rows = all.filter(({ ids }) => ids.some((id) => matches.has(id))).sort((a, b) => direction * ORDERS[key](a, b));
    const longest = all.reduce((most, { time, full }) => Math.max(most, time[1], full), 0);
    const worst = all.reduce((most, { error }) => Math.max(most, error[1]), 0);
    shown = rows.slice(0, limit);
    if (!kept) body.replaceChildren();
    body.append(...shown.slice(kept).map((each) => row(each, longest, worst)));
    byId("shown").value = `${shown.length} of ${rows.length} rows`;
    byId("more").hidden = rows.length <= limit;
    for (const header of headers) {
      header.ariaSort = header.dataset.sort === key ? (direction > 0 ? "ascending" : "descending") : null;
    }
    mark();
  }

  // Highlights the row of the selected site.
  function mark() {
    shown.forEach(({ ids }, index) => body.rows[index].setAttribute("aria-current", ids.includes(selected)));
  }

  for (const header of headers) {
    header.addEventListener("click", () => {
      const { sort } = header.dataset;
      // Time and error sort from the largest at first, and a second click reverses the order.
      direction = sort === key ? -direction : sort === "time" || sort === "error" ? -1 : 1;
      key = sort;
      draw();
    });
  }
  byId("filter").addEventListener("input", () => draw());
  byId("fold").addEventListener("change", () => draw());
  byId("more").addEventListener("click", () => {
    const next = shown.length;
    limit += MORE_ROWS;
    draw(next);
    body.rows[next].querySelector("button").focus();
  });

  return {
    start: draw,
    select(id) {
      selected = id;
      mark();
    },
  };
})();

