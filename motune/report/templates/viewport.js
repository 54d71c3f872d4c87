// Pans and zooms the HTML report's graph: `drawing` is the graph, inside the scrolling element `view`. That scrolls
// natively, so the wheel, touch and the keyboard work as anywhere else.

const viewport = (() => {
  const [view, drawing] = [byId("viewport"), byId("drawing")];
  // The least zoom, the least that is chosen automatically, the greatest, and the factor of one step.
  const [LEAST, LEGIBLE, MOST, STEP] = [0.05, 0.8, 3, 1.25];
  // A press that moves further than this many pixels is a drag, and not a click.
  const SLACK = 4;
  let zoom = 1;
  // Until the reader zooms, the graph follows the viewport's width.
  let isAutomatic = true;

  function setZoom(value) {
    drawing.style.zoom = zoom = clamp(value, LEAST, MOST);
  }

  // Zooms by a factor around the point at these window coordinates: by default the viewport's centre.
  function zoomBy(factor, x, y) {
    const [frame, before] = [view.getBoundingClientRect(), drawing.getBoundingClientRect()];
    x ??= frame.left + frame.width / 2;
    y ??= frame.top + frame.height / 2;
    isAutomatic = false;
    setZoom(zoom * factor);
    const after = drawing.getBoundingClientRect();
    view.scrollLeft += after.left + ((x - before.left) * after.width) / before.width - x;
    view.scrollTop += after.top + ((y - before.top) * after.height) / before.height - y;
  }

  // Returns the zooms at which the drawing would be as wide and as high as the viewport.
  function fittingZooms() {
    const { width, height } = drawing.getBoundingClientRect();
    return [(zoom * (view.clientWidth - 1)) / width, (zoom * (view.clientHeight - 1)) / height];
  }

  // Fits the zoom to the width after the drawing or the window has changed, unless the reader has zoomed.
  function redrawn() {
    if (isAutomatic) setZoom(clamp(fittingZooms()[0], LEGIBLE, 1));
  }

  // Scrolls the viewport, and not the page, until an element is in it.
  function show(element) {
    const [frame, box] = [view.getBoundingClientRect(), element.getBoundingClientRect()];
    if (box.left < frame.left || box.right > frame.right) view.scrollLeft += box.left - frame.left - (frame.width - box.width) / 2;
    if (box.top < frame.top || box.bottom > frame.bottom) view.scrollTop += box.top - frame.top - (frame.height - box.height) / 2;
  }

  byId("zoom-in").addEventListener("click", () => zoomBy(STEP));
  byId("zoom-out").addEventListener("click", () => zoomBy(1 / STEP));
  byId("fit").addEventListener("click", () => zoomBy(Math.min(...fittingZooms(), 1) / zoom));
  addEventListener("resize", redrawn);

  view.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
    const factor = { "+": STEP, "=": STEP, "-": 1 / STEP }[key];
    if (factor && !ctrlKey && !metaKey) zoomBy(factor);
  });

  view.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    zoomBy(Math.exp(-event.deltaY / 400), event.clientX, event.clientY);
  });

  // Where a mouse drag started: the pointer's coordinates, and the scroll position at that time.
  let press = null;
  view.addEventListener("pointerdown", ({ pointerType, clientX, clientY, target, offsetX, offsetY }) => {
    const isOnScrollbar = target === view && (offsetX >= view.clientWidth || offsetY >= view.clientHeight);
    press = pointerType === "mouse" && !isOnScrollbar ? [clientX, clientY, view.scrollLeft, view.scrollTop] : null;
  });
  view.addEventListener("pointermove", ({ buttons, clientX, clientY, pointerId }) => {
    if (!press || buttons !== 1) return;
    const [x, y, left, top] = press;
    // The capture sends the click that ends a drag to the viewport, and not to a site.
    if (Math.hypot(clientX - x, clientY - y) > SLACK) view.setPointerCapture(pointerId);
    if (view.hasPointerCapture(pointerId)) view.scrollTo(left + x - clientX, top + y - clientY);
  });
  addEventListener("pointerup", () => (press = null));

  return { redrawn, show };
})();

