// The sections that say what matters to the answer: the grid of heads, the list of relations, and the top outputs.

const { intact, heads: withoutHead, relations: withoutRelation } = model.outcomes;
const [answer, rival] = model.rivals.at(-1);
const everyHead = range(model.layers).flatMap((layer) => range(model.heads).map((head) => ({ layer, head })));
const headEffects = everyHead.map(({ layer, head }) => withoutHead[`${layer}.${head}`]?.effect);
const headsWereRemoved = headEffects[0] !== undefined;

const removalColouring = {
  key: "removal",
  label: `the change in the margin of “${answer}” over “${rival}” when one head is removed (logits)`,
  values: headEffects,
  reading: "Blue heads support the answer, and red ones oppose it.",
};
const colourings = headsWereRemoved ? [removalColouring, ...model.colourings] : model.colourings;

// The head whose removal lowers the margin most or, if none was removed, the one that adds most to it directly.
function strongestHead(among = () => true) {
  const support = headsWereRemoved ? headEffects.map((effect) => -effect) : model.colourings.find((each) => each.key === "contribution").values;
  const candidates = range(everyHead.length).filter((index) => model.included.includes(everyHead[index].layer) && among(everyHead[index]));
  return everyHead[candidates.reduce((best, index) => (support[index] > support[best] ? index : best))];
}

const rankedRelations = Object.entries(withoutRelation)
  .map(([name, { effect }]) => {
    const [layer, index] = name.split(".").map(Number);
    return { layer, index, effect };
  })
  .sort((one, other) => one.effect - other.effect);
const strongestRelation = (layer) => rankedRelations.find((each) => each.layer === layer)?.index ?? 0;

// The page shows one layer at a time, so a choice in another layer brings that layer's strongest relation or head.
const chooseHead = (layer, head) => go({ layer, head, ...(layer !== view.layer && { relation: strongestRelation(layer) }) });
function chooseRelation(layer, relation) {
  const reader = strongestHead((each) => each.layer === layer && stream(each.head) === "relational");
  go({ relation, ...(layer !== view.layer && reader) });
}

function drawGrid() {
  const colouring = colourings.find((each) => each.key === view.colour);
  const scale = colourScale(largest(colouring.values), true);
  const gap = (head) => ({ class: head === model.sensory && head > 0 && "first-relational" });
  const streams = [["sensory", model.sensory], ["relational", model.heads - model.sensory]].filter(([, count]) => count);
  const rows = range(model.layers).map((layer) => {
    const included = model.included.includes(layer);
    const buttons = range(model.heads).map((head) => {
      const index = layer * model.heads + head;
      const attributes = {
        id: `head-${layer}.${head}`,
        class: stream(head),
        "data-head": `${layer}.${head}`,
        title: `${headName(layer, head)}: ${number(colouring.values[index])}${included ? "" : " (its layer is not in this page)"}`,
        style: scale.style(colouring.values[index]),
        disabled: !included && "",
        ...choice(layer === view.layer && head === view.head),
        onclick: () => chooseHead(layer, head),
      };
      return element("td", gap(head), element("button", attributes, colouring.marks?.[index] ? "•" : ""));
    });
    return element("tr", { class: !included && "absent" }, element("th", {}, layer), ...buttons);
  });
  byId("grid").replaceChildren(
    hasRelationalHeads ? element("tr", {}, element("th"), ...streams.map(([name, count]) => element("th", { colspan: count }, name))) : "",
    element("tr", {}, element("th", {}, "layer"), ...range(model.heads).map((head) => element("th", gap(head), head))),
    ...rows,
  );
  byId("colour").value = view.colour;
  const reading = colouring.marks ? `Dots mark ${colouring.marked} heads.` : (colouring.reading ?? "");
  byId("grid-legend").replaceChildren(scale.legend(), note(`Colour: ${colouring.label}. ${reading} Click a head to open it.`));
}

function outcomeTable(id, title, outcome) {
  const row = ([label, probability]) => {
    const kind = label === answer ? "answer" : label === rival && "rival";
    const shown = probability < 0.001 ? probability.toExponential(1).replace("-", "−") : probability.toFixed(3);
    const bar = `background-size:${100 * probability}% 100%`;
    return element("tr", { class: kind }, element("td", { class: "token", title: label, style: bar }, label), element("td", {}, shown));
  };
  const total = (name) => element("tr", { class: name }, element("th", {}, name), element("td", {}, logits(outcome[name])));
  const outsideTop = outcome.answers.filter(([label]) => !outcome.top.some(([other]) => other === label));
  return element(
    "table",
    { id },
    element("caption", {}, title),
    element("thead", {}, total("margin"), outcome === intact ? element("tr", {}, element("td", { colspan: 2 }, "\u00a0")) : total("effect")),
    element("tbody", {}, element("tr", { class: "note" }, element("th", {}, model.image ? "class" : "token"), element("td", {}, "prob."))),
    element("tbody", { class: "top" }, ...outcome.top.map(row)),
    element("tbody", { class: "lower" }, ...outsideTop.map(row)),
  );
}

function drawOutcomes() {
  const tables = [
    ["intact", "With nothing removed", intact],
    ["without-head", `Without head ${view.layer}.${view.head}`, withoutHead[`${view.layer}.${view.head}`]],
    ["without-relation", `Without relation ${view.relation} of layer ${view.layer}`, withoutRelation[`${view.layer}.${view.relation}`]],
  ];
  byId("outcomes").replaceChildren(...tables.filter(([, , outcome]) => outcome).map((each) => outcomeTable(...each)));
}

// Built once, so that it keeps its scroll position.
function buildRelationList() {
  const scale = colourScale(largest(rankedRelations.map((each) => each.effect)), true);
  for (const { layer, index, effect } of rankedRelations) {
    const attributes = { id: `remove-${layer}.${index}`, onclick: () => chooseRelation(layer, index) };
    const value = element("span", { style: scale.style(effect) }, logits(effect));
    byId("relation-effects").append(element("button", attributes, `layer ${layer}, relation ${index}`, value));
  }
  byId("relation-effects")?.addEventListener("keydown", arrowKeys());
}

function drawRelationList() {
  if (rankedRelations.length) markChosen(byId("relation-effects"), `remove-${view.layer}.${view.relation}`);
}
