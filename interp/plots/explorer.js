// The view: what is chosen. It lives in the address, so that it can be reloaded, shared and stepped back through.

// Read the view from the address. Whatever is missing there, or is not in this page, gets its default.
function readAddress() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const askedIndex = (name, count) => range(count).find((index) => String(index) === asked.get(name));
  const askedHead = everyHead.find(({ layer, head }) => `${layer}.${head}` === asked.get("head") && isIncluded(layer));
  const askedColouring = colourings.find((colouring) => colouring.key === asked.get("colour"));
  const { layer, head } = askedHead ?? strongestHead();
  const defaultQuery = model.image ? 1 : length - 1; // the first patch, or the last token
  return {
    layer,
    head,
    query: askedIndex("query", length) ?? defaultQuery,
    colour: (askedColouring ?? colourings[0]).key,
    relation: askedIndex("relation", model.relations) ?? strongestRelation(layer),
    transform: TRANSFORMS.find((name) => name === asked.get("transform")) ?? "raw",
    masked: asked.get("masked") !== "false",
    weighted: asked.get("weighted") === "true",
  };
}

function changeView(changes) {
  view = { ...view, ...changes };
  const { layer, head, ...rest } = view;
  // A frame in a notebook has no address of its own.
  if (location.protocol !== "about:") location.hash = new URLSearchParams({ head: `${layer}.${head}`, ...rest });
  draw();
}

function followAddress() {
  const asked = readAddress();
  if (JSON.stringify(asked) === JSON.stringify(view)) return;
  view = asked;
  draw();
}

function draw() {
  // Drawing replaces most controls, and each has an id to be found by again.
  const focusedId = document.activeElement?.id;
  drawText();
  drawGrid();
  drawOutcomes();
  drawRelationList();
  drawImage();
  drawPattern();
  drawContribution();
  drawRelations();
  drawSymbols();
  light();
  if (focusedId) byId(focusedId)?.focus({ preventScroll: true });
}

function buildColourMenu() {
  const options = colourings.map(({ key }) => element("option", { value: key }, `Colour by ${key}`));
  byId("colour").append(...options);
  byId("colour").addEventListener("change", (event) => changeView({ colour: event.target.value }));
}

let view = readAddress();
buildText();
buildColourMenu();
byId("grid").addEventListener("keydown", arrowKeys(model.heads));
addEventListener("hashchange", followAddress);
draw();
byId("text").scrollTop = byId(`token-${view.query}`).offsetTop;
