// The sections that say what matters to the answer: the grid of heads, the list of relations, and the top outputs.

const { intact } = model.outcomes;
const [answer, rival] = model.rivals.at(-1);
const everyHead = range(model.layers).flatMap((layer) => range(model.heads).map((head) => ({ layer, head })));

// The two ways to change a head or a relation. One that supports the answer has a negative effect.
function edit(key, done, outcomes) {
  const relations = Object.entries(outcomes.relations).map(([name, { effect }]) => {
    const [layer, index] = name.split(".").map(Number);
    return { layer, index, effect };
  });
  return {
    key,
    done,
    outcomes,
    label: `the change in the margin of “${answer}” over “${rival}” when one head is ${done} (logits)`,
    values: everyHead.map(({ layer, head }) => outcomes.heads[`${layer}.${head}`]?.effect),
    support: -1,
    rankedRelations: relations.sort((one, other) => one.effect - other.effect),
  };
}
const zeroing = edit("zeroing", "zeroed", model.outcomes);
const patching = model.donor && edit("patching", "patched", model.donor.outcomes);
const shownEdit = (colour) => (colour === zeroing.key ? zeroing : patching || zeroing);

// Zeroing is never the first: later layers never meet a zero, so an early head can look needed for any answer.
const measured = (each) => (each && each.values[0] !== undefined ? [each] : []);
const [contribution, ...ofRuns] = model.colourings;
const colourings = [...measured(patching), contribution, ...measured(zeroing), ...ofRuns];

function strongestHead(among = () => true) {
  const support = colourings[0].values.map((value) => value * (colourings[0].support ?? 1));
  const candidates = range(everyHead.length).filter((index) => model.included.includes(everyHead[index].layer) && among(everyHead[index]));
  return everyHead[candidates.reduce((best, index) => (support[index] > support[best] ? index : best))];
}

const strongestRelation = (layer) => shownEdit().rankedRelations.find((each) => each.layer === layer)?.index ?? 0;

// The page shows one layer at a time, so a choice in another layer brings that layer's strongest relation or head.
const chooseHead = (layer, head) => go({ layer, head, ...(layer !== view.layer && { relation: strongestRelation(layer) }) });
function chooseRelation(layer, relation) {
  const reader = strongestHead((each) => each.layer === layer && stream(each.head) === "relational");
  go({ relation, ...(layer !== view.layer && reader) });
}

function drawGrid() {
  const colouring = colourings.find((each) => each.key === view.colour);
  const scale = supportScale(largest(colouring.values), colouring.support);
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
  const reading = `Green heads support the answer, and brown ones oppose it.${colouring.marks ? ` Dots mark ${colouring.marked} heads.` : ""}`;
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
  const { outcomes, done } = shownEdit(view.colour);
  const tables = [
    ["intact", "With nothing changed", intact],
    ["without-head", `Head ${view.layer}.${view.head} ${done}`, outcomes.heads[`${view.layer}.${view.head}`]],
    ["without-relation", `Relation ${view.relation} of layer ${view.layer} ${done}`, outcomes.relations[`${view.layer}.${view.relation}`]],
  ];
  byId("outcomes").replaceChildren(...tables.filter(([, , outcome]) => outcome).map((each) => outcomeTable(...each)));
}

// Built only when the edit changes, so that it keeps its scroll position.
function drawRelationList() {
  const { key, rankedRelations } = shownEdit(view.colour);
  const list = byId("relation-effects");
  if (!list) return;
  if (list.dataset.edit !== key) {
    const scale = supportScale(largest(rankedRelations.map((each) => each.effect)), -1);
    const buttons = rankedRelations.map(({ layer, index, effect }) => {
      const attributes = { id: `remove-${layer}.${index}`, onclick: () => chooseRelation(layer, index) };
      return element("button", attributes, `layer ${layer}, relation ${index}`, element("span", { style: scale.style(effect) }, logits(effect)));
    });
    list.replaceChildren(...buttons);
    list.dataset.edit = key;
    list.onkeydown = arrowKeys();
    list.previousElementSibling.textContent = `Effect of ${key} each relation`;
  }
  markChosen(list, `remove-${view.layer}.${view.relation}`);
}
