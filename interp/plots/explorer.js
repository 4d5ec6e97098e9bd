// The view: what is chosen. It lives in the address, so that it can be reloaded, shared and stepped back through.

// Read the view from the address. Whatever is missing there, or is not in this page, gets its default.
function readAddress() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const askedAmong = (key, options) => options.find((option) => String(option) === asked.get(key));
  const askedUnit = (key, units) => units.find((unit) => unit.name === asked.get(key));
  const askedSwitch = (key) => askedAmong(key, [true, false]);
  const head = askedUnit("head", includedHeads) ?? strongestHead(includedHeads);
  const relation = askedUnit("relation", includedRelations) ?? strongestRelation(includedRelations);
  const colourKeys = colourings.map((colouring) => colouring.key);
  const defaultQuery = model.image ? 1 : length - 1; // the first patch, or the last token
  return {
    head: head.name,
    relation: relation?.name ?? "none",
    query: askedAmong("query", range(length)) ?? defaultQuery,
    colour: askedAmong("colour", colourKeys) ?? colourKeys[0],
    first: askedSwitch("first") ?? !model.first_token_is_sink,
    transform: askedAmong("transform", TRANSFORMS) ?? "raw",
    masked: askedSwitch("masked") ?? true,
    weighted: askedSwitch("weighted") ?? false,
  };
}

function changeView(changes) {
  view = { ...view, ...changes };
  writeAddress();
  draw();
}

// A click adds a step to the browser's history. An arrow key replaces the last step, since a walk takes many.
function writeAddress() {
  if (location.protocol === "about:") return; // a frame in a notebook has no address of its own
  const address = `#${new URLSearchParams(view)}`;
  if (lastInputWasArrow) location.replace(address);
  else location.assign(address);
}

function noteInput(event) {
  lastInputWasArrow = event.type === "keydown" && event.key.startsWith("Arrow");
}

function followAddress() {
  const asked = readAddress();
  if (JSON.stringify(asked) === JSON.stringify(view)) return;
  view = asked;
  draw();
}

function followWidth() {
  if (fittedCellSize() === cellSize) return;
  cellSize = fittedCellSize();
  draw();
}

function draw() {
  // Drawing replaces most controls and maps, and each has an id to be found by again.
  const focusedId = document.activeElement?.id;
  const scrolled = [...document.querySelectorAll(".sideways")].map(({ id, scrollLeft }) => ({ id, scrollLeft }));
  drawText();
  drawGrid();
  drawMeasures();
  drawOutcomes();
  drawHeadList();
  drawRelationList();
  drawImage();
  drawPattern();
  drawContribution();
  drawRelations();
  drawSymbols();
  pointAtNothing();
  for (const { id, scrollLeft } of scrolled) byId(id).scrollLeft = scrollLeft;
  reveal(byId("grid-frame"), byId(`head-${view.head}`));
  if (focusedId) byId(focusedId)?.focus({ preventScroll: true });
}

function buildColourMenu() {
  const options = colourings.map(({ key }) => element("option", { value: key }, `Colour by ${key}`));
  byId("colour").append(...options);
  byId("colour").addEventListener("change", (event) => changeView({ colour: event.target.value }));
}

let view = readAddress();
let lastInputWasArrow = false;
buildText();
buildColourMenu();
byId("grid").addEventListener("keydown", arrowKeys(model.heads));
addEventListener("hashchange", followAddress);
addEventListener("resize", followWidth);
addEventListener("keydown", noteInput, { capture: true });
addEventListener("pointerdown", noteInput, { capture: true });
addEventListener("click", readOutTitle, { capture: true });
draw();
byId("text").scrollTop = byId(`token-${view.query}`).offsetTop;
