// The view: what is chosen. It lives in the address, so that it can be reloaded, shared and stepped back through.

function readAddress() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const askedIndex = (name, count) => range(count).find((index) => String(index) === asked.get(name));
  const askedHead = everyHead.find(({ layer, head }) => `${layer}.${head}` === asked.get("head") && model.included.includes(layer));
  const { layer, head } = askedHead ?? strongestHead();
  return {
    layer,
    head,
    query: askedIndex("query", length) ?? (model.image ? 1 : length - 1),
    colour: (colourings.find((each) => each.key === asked.get("colour")) ?? colourings[0]).key,
    relation: askedIndex("relation", model.relations) ?? strongestRelation(layer),
    transform: TRANSFORMS.find((name) => name === asked.get("transform")) ?? "raw",
    masked: asked.get("masked") !== "false",
    weighted: asked.get("weighted") === "true",
  };
}

function go(changes) {
  const { layer, head, ...rest } = (view = { ...view, ...changes });
  // A frame in a notebook has no address of its own.
  if (location.protocol !== "about:") location.hash = new URLSearchParams({ head: `${layer}.${head}`, ...rest });
  draw();
}

function draw() {
  const focused = document.activeElement?.id; // drawing replaces most controls, and each has an id to be found by again
  const sections = [drawText, drawGrid, drawOutcomes, drawRelationList, drawImage, drawPattern, drawContribution, drawRelations, drawSymbols];
  for (const section of sections) section();
  light();
  if (focused) byId(focused)?.focus({ preventScroll: true });
}

let view = readAddress();
buildText();
byId("grid").addEventListener("keydown", arrowKeys(model.heads));
byId("colour").append(...colourings.map((each) => element("option", { value: each.key }, `Colour by ${each.key}`)));
byId("colour").addEventListener("change", (event) => go({ colour: event.target.value }));
addEventListener("hashchange", () => {
  if (JSON.stringify(readAddress()) === JSON.stringify(view)) return;
  view = readAddress();
  draw();
});
draw();
byId("text").scrollTop = byId(`token-${view.query}`).offsetTop;
