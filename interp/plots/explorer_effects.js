// The sections that say what matters to the answer: the grid of heads, the list of relations, and the top outputs.

const { intact } = model.outcomes;
const [answer, rival] = model.rivals.at(-1);
const everyHead = range(model.layers).flatMap((layer) => range(model.heads).map((head) => ({ layer, head })));
const headIndex = (layer, head) => layer * model.heads + head; // in `everyHead`, and in a colouring's values

// Describe one of the two ways to change a head or a relation. An edit is also a colouring of the grid.
function describeEdit(key, participle, outcomes) {
  const relations = Object.entries(outcomes.relations).map(([name, { effect }]) => {
    const [layer, index] = name.split(".").map(Number);
    return { layer, index, effect };
  });
  return {
    key,
    participle,
    outcomes,
    label: `the change in the margin of “${answer}” over “${rival}” when one head is ${participle} (logits)`,
    values: everyHead.map(({ layer, head }) => outcomes.heads[`${layer}.${head}`]?.effect),
    supportSign: -1, // changing what supports the answer has a negative effect
    rankedRelations: relations.sort((first, second) => first.effect - second.effect),
  };
}

const zeroing = describeEdit("zeroing", "zeroed", model.outcomes);
const patching = model.donor ? describeEdit("patching", "patched", model.donor.outcomes) : null;
const defaultEdit = patching ?? zeroing;
const shownEdit = () => (view.colour === zeroing.key ? zeroing : defaultEdit);

// Zeroing is never the first: later layers never meet a zero, so an early head can look needed for any answer.
function listColourings() {
  const wasMeasured = (edit) => edit !== null && edit.values[0] !== undefined;
  const [contribution, ...ofRuns] = model.colourings;
  const listed = [];
  if (wasMeasured(patching)) listed.push(patching);
  listed.push(contribution);
  if (wasMeasured(zeroing)) listed.push(zeroing);
  return [...listed, ...ofRuns];
}
const colourings = listColourings();

// Find the head of this page that supports the answer most, by the first colouring.
function strongestHead(isCandidate = () => true) {
  const { values, supportSign = 1 } = colourings[0];
  const support = ({ layer, head }) => values[headIndex(layer, head)] * supportSign;
  const candidates = everyHead.filter((candidate) => isIncluded(candidate.layer) && isCandidate(candidate));
  return candidates.reduce((best, candidate) => (support(candidate) > support(best) ? candidate : best));
}

function strongestRelation(layer) {
  const strongest = defaultEdit.rankedRelations.find((ranked) => ranked.layer === layer);
  return strongest?.index ?? 0;
}

// The page shows one layer at a time, so a choice in another layer brings that layer's strongest relation or head.

function chooseHead(layer, head) {
  if (layer === view.layer) changeView({ head });
  else changeView({ layer, head, relation: strongestRelation(layer) });
}

function chooseRelation(layer, index) {
  if (layer === view.layer) {
    changeView({ relation: index });
    return;
  }
  const { head } = strongestHead((candidate) => candidate.layer === layer && stream(candidate.head) === "relational");
  changeView({ layer, head, relation: index });
}

// The grid of heads.

function drawGrid() {
  const colouring = colourings.find(({ key }) => key === view.colour);
  const scale = supportScale(largest(colouring.values), colouring.supportSign);
  const rows = range(model.layers).map((layer) => gridRow(layer, colouring, scale));
  byId("grid").replaceChildren(...gridHeadings(), ...rows);
  byId("colour").value = view.colour;

  const sentences = [`Colour: ${colouring.label}.`, "Green heads support the answer, and brown ones oppose it."];
  if (colouring.marks) sentences.push(`Dots mark ${colouring.marked} heads.`);
  sentences.push("Click a head to open it.");
  byId("grid-legend").replaceChildren(scale.legend(), note(sentences.join(" ")));
}

// Give the attributes of a cell in a head's column, which leave a gap between the two streams.
function columnAttributes(head) {
  return head === model.sensory && head > 0 ? { class: "first-relational" } : {};
}

function gridHeadings() {
  const numbers = range(model.heads).map((head) => element("th", columnAttributes(head), head));
  const numbersRow = element("tr", {}, element("th", {}, "layer"), ...numbers);
  if (!hasRelationalHeads) return [numbersRow];

  const streamsRow = element("tr", {}, element("th"));
  if (model.sensory) streamsRow.append(element("th", { colspan: model.sensory }, "sensory"));
  streamsRow.append(element("th", { colspan: model.heads - model.sensory }, "relational"));
  return [streamsRow, numbersRow];
}

function gridRow(layer, colouring, scale) {
  const cells = range(model.heads).map((head) => {
    return element("td", columnAttributes(head), headButton(layer, head, colouring, scale));
  });
  const attributes = isIncluded(layer) ? {} : { class: "absent" };
  return element("tr", attributes, element("th", {}, layer), ...cells);
}

function headButton(layer, head, colouring, scale) {
  const index = headIndex(layer, head);
  const value = colouring.values[index];
  const absence = isIncluded(layer) ? "" : " (its layer is not in this page)";
  const attributes = {
    id: `head-${layer}.${head}`,
    class: stream(head),
    "data-head": `${layer}.${head}`,
    title: `${headName(layer, head)}: ${number(value)}${absence}`,
    style: scale.style(value),
    disabled: !isIncluded(layer),
    ...choice(layer === view.layer && head === view.head),
    onclick: () => chooseHead(layer, head),
  };
  if (colouring.estimated?.[index]) return element("button", attributes, "×");
  return element("button", attributes, colouring.marks?.[index] ? "•" : "");
}

// The top outputs.

function drawOutcomes() {
  const { outcomes, participle } = shownEdit();
  const tables = [outcomeTable("intact", "With nothing changed", intact)];
  const ofHead = outcomes.heads[`${view.layer}.${view.head}`];
  if (ofHead) {
    const title = `Head ${view.layer}.${view.head} ${participle}`;
    tables.push(outcomeTable("without-head", title, ofHead));
  }
  const ofRelation = outcomes.relations[`${view.layer}.${view.relation}`];
  if (ofRelation) {
    const title = `Relation ${view.relation} of layer ${view.layer} ${participle}`;
    tables.push(outcomeTable("without-relation", title, ofRelation));
  }
  byId("outcomes").replaceChildren(...tables);
}

function outcomeTable(id, title, outcome) {
  function logitsRow(name) {
    return element("tr", { class: name }, element("th", {}, name), element("td", {}, logits(outcome[name])));
  }
  const blankRow = element("tr", {}, element("td", { colspan: 2 }, "\u00a0"));
  const effectRow = outcome === intact ? blankRow : logitsRow("effect");
  const outputKind = model.image ? "class" : "token";
  const headings = element("tr", { class: "note" }, element("th", {}, outputKind), element("td", {}, "prob."));
  const topLabels = outcome.top.map(([label]) => label);
  const answersBelowTop = outcome.answers.filter(([label]) => !topLabels.includes(label));
  return element(
    "table",
    { id },
    element("caption", {}, title),
    element("thead", {}, logitsRow("margin"), effectRow),
    element("tbody", {}, headings),
    element("tbody", { class: "top" }, ...outcome.top.map(outputRow)),
    element("tbody", { class: "lower" }, ...answersBelowTop.map(outputRow)),
  );
}

function outputRow([label, probability]) {
  const attributes = {};
  if (label === answer) attributes.class = "answer";
  else if (label === rival) attributes.class = "rival";
  const bar = `background-size:${100 * probability}% 100%`;
  const labelCell = element("td", { class: "token", title: label, style: bar }, label);
  const written = probability < 0.001 ? probability.toExponential(1).replace("-", "−") : probability.toFixed(3);
  return element("tr", attributes, labelCell, element("td", {}, written));
}

// The list of relations. It is built only when the edit changes, so that it keeps its scroll position.

function drawRelationList() {
  const list = byId("relation-effects");
  if (!list) return;
  const { key, rankedRelations, supportSign } = shownEdit();
  if (list.dataset.edit !== key) {
    const effects = rankedRelations.map(({ effect }) => effect);
    const scale = supportScale(largest(effects), supportSign);
    list.replaceChildren(...rankedRelations.map((ranked) => relationButton(ranked, scale)));
    list.dataset.edit = key;
    list.onkeydown = arrowKeys();
    list.previousElementSibling.textContent = `Effect of ${key} each relation`;
  }
  markChosen(list, `remove-${view.layer}.${view.relation}`);
}

function relationButton({ layer, index, effect }, scale) {
  const attributes = { id: `remove-${layer}.${index}`, onclick: () => chooseRelation(layer, index) };
  const swatch = element("span", { style: scale.style(effect) }, logits(effect));
  return element("button", attributes, `layer ${layer}, relation ${index}`, swatch);
}
