// Starts the HTML report's views, and keeps the graph, the table, the panel and the URL's fragment (`#site-3`) on the
// same selected site (matrix product). It is the last of the page's scripts.

// Where the focus goes back to when the panel closes.
let returnTo = null;

// Selects a site in every view, and moves the keyboard's focus if it would be lost. An id of null clears the selection.
function select(id) {
  const focused = document.activeElement;
  const wasInPanel = panel.element.contains(focused);
  if (!wasInPanel) returnTo = focused;
  for (const view of [graph, table]) view.select(id);
  panel.show(id);
  if (id) {
    announce(`Site ${id}: ${sites.get(id).name}`);
    // The focused element may be gone: the panel hides the advice, and has replaced its own links.
    if (wasInPanel || !focused.checkVisibility()) panel.element.focus({ preventScroll: true });
    else if (focused.matches("button")) focused.scrollIntoView({ block: "nearest" });
    byId("panel-title").scrollIntoView({ block: "nearest" });
  } else if (wasInPanel) {
    (returnTo?.isConnected ? returnTo : byId("search")).focus({ preventScroll: true });
  }
  // A notebook's frame has no address of its own.
  if (location.protocol !== "about:") history.replaceState(null, "", id ? `#site-${id}` : location.href.split("#")[0]);
}

function selectFromAddress() {
  const id = Number(location.hash.replace("#site-", ""));
  if (sites.has(id)) select(id);
}

document.addEventListener("click", (event) => {
  const { target } = event;
  const picked = target.closest("[data-site]");
  if (picked) select(Number(picked.dataset.site));
  else if (target.closest("[data-copy]")) copyText(target.previousElementSibling);
  else if (target.closest("#close")) select(null);
  // A click with no pointer came from Enter or Space, so the keyboard's focus moves into the panel.
  if (event.detail === 0 && (picked || target.closest("[data-ids]"))) panel.element.focus({ preventScroll: true });
});
document.addEventListener("keydown", ({ key }) => {
  if (key === "Escape") select(null);
});
addEventListener("hashchange", selectFromAddress);

graph.start();
table.start();
selectFromAddress();
