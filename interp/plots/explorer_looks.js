// The sections that say where the chosen head looks and what it writes, and what the relations and symbols are.

const LEAST_ATTENTION_REACH = 0.1; // so that a head which attends to nothing but the first token is pale

// The text. It is built once, so that a long one keeps its scroll position.

function buildText() {
  const tokens = model.tokens.map((text, position) => {
    const attributes = {
      id: `token-${position}`,
      class: tokenClass(position),
      ...asQuery(position),
      ...asKey(position),
      onclick: () => changeView({ query: position }),
    };
    return element("button", attributes, text);
  });
  byId("text").append(...tokens);
  if (model.donor) byId("text").append(donorText());
  byId("text").addEventListener("keydown", arrowKeys());
}

function donorText() {
  const tokens = model.donor.tokens.map((text, position) => {
    return element("span", { id: `donor-token-${position}`, class: tokenClass(position) }, text);
  });
  const caption = element("span", { class: "note" }, "(the donor; tokens that differ are underlined)");
  return element("div", { id: "donor" }, ...tokens, caption);
}

function drawText() {
  const row = fromQuery(attention());
  const donorRow = model.donor ? fromQuery(attention(DONOR)) : [];
  const shownValues = colouredValues([...row, ...donorRow]);
  const scale = colourScale(largest(shownValues, LEAST_ATTENTION_REACH), hasNegative(shownValues));
  tintTokens("token", model.tokens, row, scale, "the attention");
  if (model.donor) tintTokens("donor-token", model.donor.tokens, donorRow, scale, "the donor's attention");
  markChosen(byId("text"), `token-${view.query}`);

  const source = `“${model.tokens[view.query]}” (position ${view.query})`;
  const caption = `Where ${headName(chosenHead())} looks from ${source}`;
  byId("tint").replaceChildren(element("b", {}, caption), scale.legend(), checkbox("first", "colour the first token"));
  if (!view.first) byId("tint").append(element("span", { class: "note" }, `It is grey, and takes ${number(row[0])}.`));
}

function tintTokens(idPrefix, tokens, row, scale, mapName) {
  row.forEach((value, key) => {
    const token = byId(`${idPrefix}-${key}`);
    if (Number.isNaN(value)) token.style.cssText = "";
    else if (isLeftOut(key)) token.style.cssText = `background:rgb(${LEFT_OUT_RGB});color:#000`;
    else token.style.cssText = scale.style(value);
    token.title = describeCell({ query: view.query, key, value, tokens, mapName }).textContent;
  });
}

// The image. Position 0 is the class token, and the patches follow it row by row.

function drawImage() {
  if (!model.image) return;
  const source = view.query === 0 ? "the class token" : `patch ${model.tokens[view.query]}`;
  const classTokenAttributes = {
    id: "class-token",
    "data-patch": 0,
    "aria-pressed": String(view.query === 0),
    onclick: () => changeView({ query: 0 }),
  };
  const classToken = element("button", classTokenAttributes, "the class token");
  const pattern = attention();
  const relations = model.relations ? relationsOf(chosenRelation().layer) : [];
  const relationOverlays = relations.map((relation) => {
    const id = `relation-${relation.index}`;
    return overlay(id, relationMapName(relation), relationMap(relation), areRelationsSigned());
  });
  byId("image").style.setProperty("--picture", `url(${model.image.address})`);
  byId("image").replaceChildren(
    element("h2", {}, `From ${source}`),
    note("The colour around a patch is its value. Choose a patch to make it the source, or ", classToken),
    overlay("attention", `attention of head ${view.head}`, pattern, hasNegative(pattern)),
    ...relationOverlays,
  );
}

function overlay(id, title, map, signed) {
  const row = fromQuery(map);
  const scale = colourScale(largest(row.subarray(1)), signed);
  const patches = range(length - 1).map((patch) => patchButton(id, patch, row, scale));
  const { columns } = model.image;
  const attributes = {
    class: "patches",
    style: `grid-template-columns:repeat(${columns},1fr)`,
    onkeydown: arrowKeys(columns),
  };
  const grid = element("div", attributes, ...patches);
  return element("figure", {}, element("figcaption", {}, title), grid, scale.legend());
}

function patchButton(overlayId, patch, row, scale) {
  const position = patch + 1;
  const tabStop = view.query || 1; // while the class token is the source, Tab stops at the first patch
  const attributes = {
    id: `${overlayId}-patch-${position}`,
    "data-patch": position,
    ...choice(position === view.query),
    tabindex: position === tabStop ? 0 : -1,
    title: `patch ${model.tokens[position]}: ${number(row[position])}`,
    style: scale.style(row[position]),
    onclick: () => changeView({ query: position }),
  };
  return element("button", attributes, patchTile(patch));
}

// A tile has the whole picture as its background, enlarged and moved so that one patch shows.
function patchTile(patch) {
  const { columns } = model.image;
  const rows = (length - 1) / columns;
  const shareAcross = (patch % columns) / Math.max(1, columns - 1);
  const shareDown = Math.floor(patch / columns) / Math.max(1, rows - 1);
  const size = `${100 * columns}% ${100 * rows}%`;
  const place = `${100 * shareAcross}% ${100 * shareDown}%`;
  return element("i", { style: `background-size:${size};background-position:${place}` });
}

// The chosen head.

function attentionScale(values) {
  const leastReach = view.first ? 1 : LEAST_ATTENTION_REACH;
  return colourScale(largest(values, leastReach), hasNegative(values));
}

function drawPattern() {
  byId("pattern").replaceChildren(
    element("h2", {}, `Attention of ${headName(chosenHead())}`),
    note("A row is the token that looks (the query), and a column is the token looked at (the key)."),
    ...comparedMaps("attention", attention, attentionScale),
  );
}

function drawContribution() {
  const head = chosenHead();
  const arrays = layerArrays(head.layer);
  const terms = ["total"];
  if (stream(head) === "relational" && arrays.relation_term) terms.push("relation_term", "symbol_term");
  const columns = terms.map((term) => arrays[term].slice(head.index * length, (head.index + 1) * length));
  // A text's table has the grid's scale, so a head that adds little is pale. An image's patches each add a small share.
  const leastReach = model.image ? 0 : contribution.scale.reach;
  const scale = supportScale(Math.max(...columns.map((column) => largest(column, leastReach))));
  const headings = ["at", "for", "over", ...terms].map((name) => element("th", {}, name.replace("_", " ")));
  const rows = range(length).map((position) => contributionRow(position, columns, scale));
  const table = element("table", {}, element("tr", {}, ...headings), ...rows);
  const scroller = element("div", { class: "scroll" }, table);
  byId("contribution").replaceChildren(
    element("h2", {}, `Direct contribution of head ${head.name}`),
    note(model.image ? "In logits, for one class over another." : "In logits, for one next token over another."),
    scroller,
  );
  if (!model.image) scroller.scrollTop = scroller.scrollHeight;
}

function contributionRow(position, columns, scale) {
  const tokens = [model.tokens[position], ...model.rivals[position]];
  const tokenCells = tokens.map((text) => element("td", { class: "token", title: text }, text));
  const values = columns.map((column) => column[position]);
  const valueCells = values.map((value) => element("td", { style: scale.style(value) }, logits(value)));
  return element("tr", asQuery(position), ...tokenCells, ...valueCells);
}

// The chosen relation.

const relationScale = (values) => colourScale(largest(values), areRelationsSigned());

function drawRelations() {
  if (!model.relations) return;
  const relation = chosenRelation();
  const thumbnails = relationsOf(relation.layer).map(thumbnail);
  byId("relations").replaceChildren(
    element("h2", {}, capitalised(relationMapName(relation))),
    element("div", { class: "line controls" }, ...relationControls(relation)),
    ...comparedMaps("relation", (prefix) => relationMap(relation, prefix), relationScale),
    note("The layer's relational heads share these relations. Each has its own colour scale."),
    element("div", { id: "thumbnails", onkeydown: arrowKeys() }, ...thumbnails),
  );
}

function relationControls(relation) {
  const chooseLayer = (layer) => changeView({ relation: strongestRelation(relationsOf(layer)).name });
  const controls = [
    menu("layer", "layer", model.included, relation.layer, chooseLayer),
    menu("transform", "transform", TRANSFORMS, view.transform, (transform) => changeView({ transform })),
  ];
  if (model.masked) controls.push(checkbox("masked", "masked"));
  controls.push(checkbox("weighted", `weighted by the attention of head ${weightingHead().name}`));
  return controls;
}

function thumbnail(relation) {
  const map = relationMap(relation);
  const attributes = {
    id: `thumbnail-${relation.index}`,
    "data-relation": relation.index,
    ...choice(relation.name === view.relation),
    onclick: () => changeView({ relation: relation.name }),
  };
  return element("button", attributes, paint(map, relationScale(colouredValues(map))), relation.index);
}

// The symbols of the chosen head's layer.

function drawSymbols() {
  const { layer } = chosenHead();
  const cosines = layerArrays(layer).symbols;
  if (!cosines) return;
  const meaning = model.relative
    ? "Symbols depend on the offset from query to key. This is each one's cosine with that of offset 0."
    : "The cosine between two tokens' symbols: 1 means the same symbol.";
  byId("symbols").replaceChildren(
    element("h2", {}, `Symbols of layer ${layer}`),
    note(meaning),
    ...tokenMap("symbols", "the symbols", cosines, colourScale(1, true)),
  );
}
