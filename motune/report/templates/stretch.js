// Makes room in a block's drawing for the parts that are open. Graphviz drew them all closed.

// A map of one axis that widens each span [start, length] to its wanted length. It keeps the order of all points,
// so boxes that were apart stay apart.
function stretchedAxis(spans) {
  const cuts = [...new Set(spans.flatMap(([start, length]) => [start, start + length]))].sort((a, b) => a - b);
  const pieces = cuts.slice(1).map((end, index) => {
    const covering = spans.filter(([start, length]) => start <= cuts[index] && end <= start + length);
    return [cuts[index], end, Math.max(1, ...covering.map(([, length, wanted]) => wanted / length))];
  });
  return (at) => pieces.reduce((moved, [start, end, scale]) => moved + (clamp(at, start, end) - start) * (scale - 1), at);
}

const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

// The block's size, boxes and wires, once its parts have these sizes.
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

