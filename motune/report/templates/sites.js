// The report's sites, as `explorer.py` wrote them, and what the graph, the table and the panel all ask of them.

const data = JSON.parse(byId("data").textContent);
const sites = new Map(data.sites.map((site) => [site.ids[0], { ...site, readers: [] }]));
for (const [id, site] of sites) {
  for (const source of site.reads) sites.get(source).readers.push(id);
}
// For each site, the sites with its place in every copy of a repeat.
for (const { ids } of data.folded) {
  for (const id of ids) sites.get(id).copies = ids;
}

// The sites whose results reach this one only through others.
function furtherAncestors(id) {
  const direct = sites.get(id).reads;
  const found = new Set(direct);
  // A Set's iterator also visits what is added on the way.
  for (const site of found) {
    for (const source of sites.get(site).reads) found.add(source);
  }
  for (const near of [id, ...direct]) found.delete(near);
  return [...found].sort((a, b) => a - b);
}

// The ids of the sites that have every word of the query. A number alone is an id.
function findSites(query) {
  if (!query) return [...sites.keys()];
  if (sites.has(Number(query))) return [Number(query)];
  const words = query.toLowerCase().split(/\s+/);
  const matches = ({ name, source, levels, tags }) => {
    const text = [name, source, levels[0][0], ...tags].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  };
  return [...sites.keys()].filter((id) => matches(sites.get(id)));
}

const counted = (name, count) => (count > 1 ? `${name} ×${count}` : name);

function chip(level, count = 1) {
  const { fill, ink, meaning } = data.levels[level];
  return html("span", { class: "chip", title: meaning, style: `background:${fill};color:${ink}` }, counted(level, count));
}

const tag = (text) => html("span", { class: "tag" }, text);

