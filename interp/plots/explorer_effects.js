// The sections that say what matters to the answer: the grid of heads, the ranked lists, and the top outputs.

// The grid of heads.

function drawGrid() {
  const colouring = shownColouring();
  const rows = range(model.layers).map((layer) => gridRow(layer, colouring));
  byId("grid").replaceChildren(...gridHeadings(), ...rows);
  byId("colour").value = view.colour;
  byId("grid-legend").replaceChildren(colouring.scale.legend(), gridCaption(colouring));
}

function gridCaption(colouring) {
  const meaning = `Colour: ${colouring.label}. `;
  if (!colouring.isOfRun) return note(meaning, "Green heads support the answer, and brown ones oppose it.");
  const source = `These come from the saved run, and do not describe this ${model.image ? "image" : "text"}. `;
  const crosses = colouring.estimated.includes(true) ? " Crosses mark estimates from gradients." : "";
  return note(meaning, source, element("b", {}, colouring.verdict), crosses);
}

// Give the attributes of a cell in a head's column, which leave a gap between the two streams.
function columnAttributes(index) {
  return index === model.sensory && index > 0 ? { class: "first-relational" } : {};
}

function gridHeadings() {
  const numbers = range(model.heads).map((index) => element("th", columnAttributes(index), index));
  const numbersRow = element("tr", {}, element("th", {}, "layer"), ...numbers);
  if (!hasRelationalHeads) return [numbersRow];

  const streamsRow = element("tr", {}, element("th"));
  if (model.sensory) streamsRow.append(element("th", { colspan: model.sensory }, "sensory"));
  streamsRow.append(element("th", { colspan: model.heads - model.sensory }, "relational"));
  return [streamsRow, numbersRow];
}

function gridRow(layer, colouring) {
  const heads = everyHead.filter((head) => head.layer === layer);
  const cells = heads.map((head) => element("td", columnAttributes(head.index), headButton(head, colouring)));
  const attributes = isIncluded(layer) ? {} : { class: "absent" };
  return element("tr", attributes, element("th", {}, layer), ...cells);
}

function headButton(head, colouring) {
  const value = valueOf(colouring, head);
  const evidence = colouring.isOfRun ? ` ${evidenceOn(colouring, head)}` : "";
  const absence = isIncluded(head.layer) ? "" : " (its layer is not in this page)";
  const attributes = {
    id: `head-${head.name}`,
    class: stream(head),
    "data-head": head.name,
    title: `${headName(head)}: ${number(value)}${evidence}${absence}`,
    style: colouring.scale.style(value),
    disabled: !isIncluded(head.layer),
    ...choice(head.name === view.head),
    onclick: () => changeView({ head: head.name }),
  };
  return element("button", attributes, markOn(colouring, head));
}

// The chosen head's value by every measure.

function drawMeasures() {
  const head = chosenHead();
  const rowsOf = (listed) => listed.map((colouring) => measureRow(colouring, head));
  const ofPrompt = colourings.filter((colouring) => !colouring.isOfRun);
  const ofRun = colourings.filter((colouring) => colouring.isOfRun);
  const rows = rowsOf(ofPrompt);
  if (ofRun.length) {
    const heading = element("td", { colspan: 3, class: "note" }, "Means in the saved run, with 95% intervals");
    rows.push(element("tr", {}, heading), ...rowsOf(ofRun));
  }
  byId("measures-title").textContent = capitalised(headName(head));
  byId("measures").replaceChildren(...rows);
}

function measureRow(colouring, head) {
  const attributes = { "data-measure": colouring.key, class: colouring.key === view.colour ? "shown" : false };
  const remark = `${remarkOn(colouring, head)} ${markOn(colouring, head)}`;
  return element(
    "tr",
    attributes,
    element("th", {}, colouring.key),
    element("td", {}, headSwatch(colouring, head)),
    element("td", { class: "remark" }, remark),
  );
}

const swatch = (text, style) => element("span", { class: "swatch", style }, text);

function headSwatch(colouring, head) {
  return swatch(writtenValue(colouring, head), colouring.scale.style(valueOf(colouring, head)));
}

// The ranked lists. Each is built only when its measure changes, so that it keeps its scroll position.

function drawRanking(list, measure, title, makeButtons, chosenId) {
  if (list.dataset.measure !== measure) {
    list.replaceChildren(...makeButtons());
    list.onkeydown = arrowKeys();
    list.previousElementSibling.textContent = title;
    list.scrollTop = 0;
  } else if (list.dataset.chosen !== chosenId) {
    reveal(list, byId(chosenId));
  }
  list.dataset.measure = measure;
  list.dataset.chosen = chosenId;
  markChosen(list, chosenId);
}

function drawHeadList() {
  const colouring = shownColouring();
  function makeButtons() {
    const ranked = rankedBySize(everyHead, (head) => valueOf(colouring, head));
    return ranked.map((head) => rankedHeadButton(head, colouring));
  }
  const title = `Heads by ${colouring.key}`;
  drawRanking(byId("head-effects"), colouring.key, title, makeButtons, `ranked-head-${view.head}`);
}

function rankedHeadButton(head, colouring) {
  const attributes = {
    id: `ranked-head-${head.name}`,
    disabled: !isIncluded(head.layer),
    onclick: () => changeView({ head: head.name }),
  };
  const label = `${headName(head)} ${markOn(colouring, head)}`;
  const button = element("button", attributes, label, headSwatch(colouring, head));
  if (colouring.isOfRun) button.append(element("small", {}, evidenceOn(colouring, head)));
  return button;
}

function drawRelationList() {
  const list = byId("relation-effects");
  if (!list) return;
  const { key, outcomes, scale } = shownEdit();
  const effectOf = (relation) => outcomes.relations[relation.name].effect;
  function makeButtons() {
    const ranked = rankedBySize(includedRelations, effectOf);
    return ranked.map((relation) => rankedRelationButton(relation, effectOf(relation), scale));
  }
  drawRanking(list, key, `Relations by ${key}`, makeButtons, `ranked-relation-${view.relation}`);
}

function rankedRelationButton(relation, effect, scale) {
  const attributes = { id: `ranked-relation-${relation.name}`, onclick: () => changeView({ relation: relation.name }) };
  const label = `layer ${relation.layer}, relation ${relation.index}`;
  return element("button", attributes, label, swatch(logits(effect), scale.style(effect)));
}

// The top outputs.

function drawOutcomes() {
  const { outcomes, participle } = shownEdit();
  const tables = [outcomeTable("intact", model.image ? "The image" : "The text", model.outcomes.intact)];
  if (model.donor) tables.push(outcomeTable("of-donor", "The donor", model.donor.intact));
  const ofHead = outcomes.heads[view.head];
  if (ofHead) tables.push(outcomeTable("without-head", `Head ${view.head} ${participle}`, ofHead, ofHead.effect));
  byId("outcomes").replaceChildren(...tables);

  const ofRelation = outcomes.relations[view.relation];
  if (!ofRelation) return;
  const title = `${capitalised(relationName(chosenRelation()))} ${participle}`;
  byId("relation-outcome").replaceChildren(outcomeTable("without-relation", title, ofRelation, ofRelation.effect));
}

// Make the table of one prediction. A run with nothing changed has no `effect`.
function outcomeTable(id, title, outcome, effect = null) {
  function logitsRow(name, value) {
    return element("tr", { class: name }, element("th", {}, name), element("td", {}, logits(value)));
  }
  const blankRow = element("tr", {}, element("td", { colspan: 2 }, "\u00a0"));
  const effectRow = effect === null ? blankRow : logitsRow("effect", effect);
  const outputKind = model.image ? "class" : "token";
  const headings = element("tr", { class: "note" }, element("th", {}, outputKind), element("td", {}, "prob."));
  const topLabels = outcome.top.map(([label]) => label);
  const answersBelowTop = outcome.answers.filter(([label]) => !topLabels.includes(label));
  return element(
    "table",
    { id, class: "outcome" },
    element("caption", {}, title),
    element("thead", {}, logitsRow("margin", outcome.margin), effectRow),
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
