// Stretches the layout of one block of the HTML report's graph, to make room for the parts that the reader has opened.
// A block is a group of boxes (its parts) and wires (the edges between them). Graphviz laid it out with every part
// closed when the page was written, so the page needs no layout engine. `graph.js` calls `stretch` on each redraw.

// Returns a piecewise linear map of one axis, which widens each span [start, length, wanted] to at least its wanted
// length. It keeps the order of all points, so boxes that were apart stay apart.
function stretchedAxis(spans) {
  const cuts = [...new Set(spans.flatMap(([start, length]) => [start, start + length]))].sort((a, b) => a - b);
  const pieces = cuts.slice(1).map((end, index) => {
    const covering = spans.filter(([start, length]) => start <= cuts[index] && end <= start + length);
    return [cuts[index], end, Math.max(1, ...covering.map(([, length, wanted]) => wanted / length))];
  });
  return (at) => pieces.reduce((moved, [start, end, scale]) => moved + (clamp(at, start, end) - start) * (scale - 1), at);
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// Returns the block's size, its boxes and its wires' SVG paths, once its parts have these sizes.
function stretch(block, sizes) {
  const mapX = stretchedAxis(block.boxes.map(([x, , width], index) => [x, width, sizes[index][0]]));
  const mapY = stretchedAxis(block.boxes.map(([, y, , height], index) => [y, height, sizes[index][1]]));
  const boxes = block.boxes.map(([x, y, oldWidth, oldHeight], index) => {
    const [width, height] = sizes[index];
    return [(mapX(x) + mapX(x + oldWidth) - width) / 2, (mapY(y) + mapY(y + oldHeight) - height) / 2, width, height];
  });

  // A part may be smaller than the room that a neighbour made, so a wire's end moves back onto it.
  const onto = ([left, top, width, height], [x, y]) => [clamp(x, left, left + width), clamp(y, top, top + height)];
  const wires = block.wires.map(({ source, target, points }) => {
    const moved = points.map(([x, y]) => [mapX(x), mapY(y)]);
    const [first, last] = [onto(boxes[source], moved[0]), onto(boxes[target], moved.at(-1))];
    return { source, target, path: `M${first}C${[...moved.slice(1, -1), last].join(" ")}` };
  });
  return { size: [mapX(block.size[0]), mapY(block.size[1])], boxes, wires };
}

