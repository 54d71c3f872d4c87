// Draws the HTML report's interactive graph, and handles its clicks, keys and search box. The graph is a tree of blocks
// from `explorer.py`: a leaf is a site (one matrix product), and any other block has parts. A closed block is one box,
// and an open one is a frame around its parts. A repeat, such as a network's layers, shows all its copies as one,
// `block.folded`, until it is opened. The parts of closed blocks are not in the document, so large programs stay fast.

const graph = (() => {
  const drawing = byId("drawing");
  // In pixels: a frame's title and padding.
  const [TITLE, PADDING] = [26, 9];
  // Blocks open by themselves while no more than this many boxes show.
  const FEW_BOXES = 14;
  // A box names at most this many precision levels, and otherwise gives their number.
  const FEW_LEVELS = 3;

  const opened = new Set();
  // The block of each button, and the two blocks of each wire.
  let buttons = new Map();
  let wires = new Map();
  let selected = null;
  let matches = new Set();

  // Returns the blocks inside a block's frame, or an empty list if it shows as one box.
  function shownParts(block) {
    if (opened.has(block)) return block.parts;
    if (!block.folded) return [];
    return block.folded.parts && !block.folded.folded ? block.folded.parts : [block.folded];
  }

  // Returns the blocks that show as single boxes inside a block, at any depth.
  const boxesIn = (block) => (shownParts(block).length ? shownParts(block).flatMap(boxesIn) : [block]);

  // Opens a block, and then its parts breadth first while it shows few enough boxes. Opening a repeat opens no more.
  function open(block) {
    opened.add(block);
    if (block.folded) return;
    for (const queue = boxesIn(block); queue.length; ) {
      const part = queue.shift();
      if (!part.parts) continue;
      opened.add(part);
      if (boxesIn(block).length <= FEW_BOXES) queue.push(...boxesIn(part));
      else opened.delete(part);
    }
  }

  function button(block, attributes, ...content) {
    const title = block.parts ? block.name : `${sites.get(block.ids[0]).name}\n${sites.get(block.ids[0]).source}`;
    const element = html("button", { tabindex: -1, title, "data-key": block.key, ...attributes }, ...content);
    buttons.set(element, block);
    return element;
  }

  // Builds the box of a site or a closed block. `colour` fills in its second line and its stripe.
  function box(block) {
    const { ids, parts, name, operators } = block;
    const attributes = parts ? { "aria-expanded": false } : { "data-ids": ids.join(" ") };
    const count = parts ? !name.startsWith("sites ") && ` ${ids.length} sites` : ids.length > 1 && ` ×${ids.length}`;
    const heading = [!parts && ids.length === 1 && `${ids[0]} `, html("b", {}, name), count];
    const lines = [html("span", { class: "line" }, heading), html("span", { class: "line figure" })];
    return html(
      "div",
      { class: "block" },
      operators && html("div", { class: "line operators", title: operators }, operators),
      button(block, { class: "node", ...attributes }, lines, html("span", { class: "stripe" })),
      html("span", { class: "tags" }, block.tags.map(tag)),
    );
  }

  function placed(element, [left, top, width, height]) {
    Object.assign(element.style, { left: `${left}px`, top: `${top}px`, width: `${width}px`, height: `${height}px` });
    return element;
  }

  // Draws a block's parts and the wires (edges) between them. Returns the element and its size.
  function drawParts(block) {
    const parts = block.parts.map(drawBlock);
    const { size, boxes, wires: routes } = stretch(block, parts.map((part) => part.size));
    const paths = routes.map(({ source, target, path }) => {
      const element = svg("path", { d: path, class: source > target ? "back" : undefined });
      wires.set(element, [block.parts[source], block.parts[target]]);
      return element;
    });
    const lines = svg("svg", { class: "wires", width: 1, height: 1, "aria-hidden": true }, paths);
    const elements = parts.map(({ element }, index) => placed(element, boxes[index]));
    return { element: html("div", { class: "parts" }, lines, elements), size };
  }

  // Draws a block as a box, or as a titled frame around what it shows. Returns the element and its size.
  function drawBlock(block) {
    if (!shownParts(block).length) return { element: box(block), size: block.closed };
    const isOpen = opened.has(block);
    const name = html("b", {}, counted(block.name, block.times));
    const title = button(block, { class: "line", "aria-expanded": isOpen }, name, !isOpen && " folded");
    const shown = isOpen ? block : block.folded;
    const inside = shownParts(block) === shown.parts ? drawParts(shown) : drawBlock(shown);
    const frame = html("div", { class: `block frame ${isOpen ? "" : "repeat"}` }, title, inside.element);
    placed(inside.element, [PADDING, TITLE, ...inside.size]);
    return { element: frame, size: [inside.size[0] + 2 * PADDING + 2, inside.size[1] + TITLE + PADDING + 4] };
  }

  function draw() {
    [buttons, wires] = [new Map(), new Map()];
    const { element, size } = drawParts(data.root);
    drawing.replaceChildren(placed(element, [0, 0, ...size]));
    colour();
    mark();
    viewport.redrawn();
  }

  const nodes = () => [...buttons].filter(([element]) => element.matches(".node"));

  // Colours the boxes as the "Colour by" menu says. By level, a box has a stripe of its sites' precision levels. By
  // time or error, its tint is as strong as its share.
  function colour() {
    const by = byId("colouring").value;
    const most = Math.max(...nodes().map(([, block]) => block[by]?.[1] ?? 0));
    for (const [element, block] of nodes()) {
      const levels = block.levels.toSorted((a, b) => b[1] - a[1]);
      const heat = (block[by]?.[1] ?? 0) / (most || 1);
      const tint = { time: "var(--blue)", error: "var(--red)" }[by] ?? data.levels[levels[0][0]].fill;
      const stripes = by === "level" ? block.levels.map(([name, count]) => [count, data.levels[name].fill]) : [[heat, tint]];
      const listed = levels.map(([name, count]) => (levels.length > 1 ? `${count} ${name}` : name)).join(", ");
      const names = levels.length > FEW_LEVELS ? `${levels.length} levels` : listed;
      element.style.setProperty("--tint", tint);
      element.style.setProperty("--strength", `${by === "level" ? 20 : 42 * heat}%`);
      const figures = [block[by]?.[0], names, block.executions > 1 && `${block.executions} runs`];
      element.querySelector(".figure").textContent = figures.filter(Boolean).join(" · ");
      const pieces = stripes.map(([share, fill]) => html("i", { style: `flex:${share};background:${fill}` }));
      element.querySelector(".stripe").replaceChildren(...pieces);
    }
  }

  // Highlights the selected site, the sites and wires that touch it, and the matches of a search.
  function mark() {
    const { reads = [], readers = [] } = sites.get(selected) ?? {};
    const near = new Set([...reads, ...readers]);
    for (const [element, { ids }] of nodes()) {
      element.setAttribute("aria-current", ids.includes(selected));
      element.classList.toggle("related", ids.some((id) => near.has(id)));
      element.classList.toggle("match", ids.some((id) => matches.has(id)));
    }
    for (const [element, [source, target]] of wires) {
      const isRead = target.ids.includes(selected) && reads.some((id) => source.ids.includes(id));
      const isReader = source.ids.includes(selected) && readers.some((id) => target.ids.includes(id));
      element.classList.toggle("active", isRead || isReader);
    }
    makeTabStop(nodeOf(selected) ?? drawing.querySelector("button"));
  }

  const nodeOf = (id) => nodes().find(([, block]) => block.ids.includes(id))?.[0];

  // Makes one button the graph's only stop for the Tab key, however many sites it has.
  function makeTabStop(stop) {
    for (const element of buttons.keys()) element.tabIndex = element === stop ? 0 : -1;
  }

  function focus(element) {
    makeTabStop(element);
    element.focus();
  }

  // Opens the blocks that hide a site, and brings it into the viewport.
  function reveal(id) {
    const hiding = () => boxesIn(data.root).find((block) => block.parts && block.ids.includes(id));
    if (hiding()) {
      while (hiding()) opened.add(hiding());
      draw();
    }
    viewport.show(nodeOf(id));
  }

  drawing.addEventListener("click", ({ target }) => {
    const block = buttons.get(target.closest("button"));
    if (!block) return;
    if (!block.parts) return select(block.ids.includes(selected) ? selected : block.ids[0]);
    if (!opened.delete(block)) open(block);
    draw();
    focus(drawing.querySelector(`[data-key="${block.key}"]`));
  });

  drawing.addEventListener("keydown", (event) => {
    const order = [...drawing.querySelectorAll("button")];
    const at = order.indexOf(event.target);
    const moves = { ArrowUp: at - 1, ArrowLeft: at - 1, ArrowDown: at + 1, ArrowRight: at + 1, Home: 0, End: order.length - 1 };
    if (!(event.key in moves) || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    focus(order[clamp(moves[event.key], 0, order.length - 1)]);
  });

  byId("colouring").addEventListener("change", colour);

  byId("search").addEventListener("input", ({ target }) => {
    const query = target.value.trim();
    matches = new Set(query ? findSites(query) : []);
    byId("matches").value = query && `${matches.size} found`;
    if (matches.size) reveal([...matches][0]);
    mark();
  });

  byId("search").addEventListener("keydown", ({ key }) => {
    const ids = [...matches];
    if (key === "Enter" && ids.length) select(ids[(ids.indexOf(selected) + 1) % ids.length]);
  });

  return {
    start() {
      open(data.root);
      draw();
    },
    select(id) {
      selected = id;
      if (id) reveal(id);
      mark();
    },
  };
})();

