// Loads the JSON that `explorer.py` put in the HTML report, and has the queries and small elements that the graph, the
// table and the panel share. A site is one matrix product. `reads` has the ids of the sites whose results it uses, and
// `readers` those that use its result.

const data = JSON.parse(byId("data").textContent);
const sites = new Map(data.sites.map((site) => [site.ids[0], { ...site, readers: [] }]));
for (const [id, site] of sites) {
  for (const source of site.reads) sites.get(source).readers.push(id);
}
// `copies` has a site's counterparts in every copy of a repeated block, such as a network's layers, and itself.
for (const { ids } of data.folded) {
  for (const id of ids) sites.get(id).copies = ids;
}

// Returns the ids of the sites whose results reach this one only through others.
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

// Returns the ids of the sites that match every word of the query. A number alone is taken as an id, if a site has it.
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

// Returns a label with a precision level's name, in its colour.
function chip(level, count = 1) {
  const { fill, ink, meaning } = data.levels[level];
  return html("span", { class: "chip", title: meaning, style: `background:${fill};color:${ink}` }, counted(level, count));
}

const tag = (text) => html("span", { class: "tag" }, text);

