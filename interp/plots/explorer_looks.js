// The sections that say where the chosen head looks and what it writes, and what its layer's relations and symbols are.

// The text. It is built once, so that a long one keeps its scroll position.

function buildText() {
  const tokens = model.tokens.map((text, position) => {
    const attributes = {
      id: `token-${position}`,
      class: "token",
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
    return element("span", { id: `donor-token-${position}`, class: "token" }, text);
  });
  return element("div", { id: "donor" }, ...tokens, element("span", { class: "note" }, "(the donor)"));
}

function drawText() {
  const row = fromQuery(attention());
  const donorRow = model.donor ? fromQuery(attention(DONOR)) : null;
  const reach = donorRow ? Math.max(largest(row), largest(donorRow)) : largest(row);
  const scale = colourScale(reach, hasNegative(row));
  tintTokens("token", row, scale);
  if (donorRow) tintTokens("donor-token", donorRow, scale);
  markChosen(byId("text"), `token-${view.query}`);

  const source = `“${model.tokens[view.query]}” (position ${view.query})`;
  const caption = `Where ${headName(view.layer, view.head)} looks from ${source}`;
  byId("tint").replaceChildren(element("b", {}, caption), scale.legend());
}

function tintTokens(idPrefix, row, scale) {
  row.forEach((value, position) => {
    const token = byId(`${idPrefix}-${position}`);
    token.style.cssText = Number.isNaN(value) ? "" : scale.style(value);
    token.title = `position ${position}: ${numberOrMasked(value)}`;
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
  const relationOverlays = range(model.relations).map((index) => {
    return overlay(`relation-${index}`, relationName(index), relation(index), areRelationsSigned());
  });
  byId("image").style.setProperty("--picture", `url(${model.image.address})`);
  byId("image").replaceChildren(
    element("h2", {}, `From ${source}, in layer ${view.layer}`),
    note("The colour around a patch is its value. Click a patch to make it the source, or ", classToken),
    overlay("attention", `attention of head ${view.layer}.${view.head}`, pattern, hasNegative(pattern)),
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

function drawPattern() {
  const scaleOf = (values) => colourScale(Math.max(1, largest(values)), hasNegative(values));
  byId("pattern").replaceChildren(
    element("h2", {}, `Attention of ${headName(view.layer, view.head)}`),
    note("Rows are queries, and columns are keys."),
    ...comparedMaps(attention, scaleOf),
  );
}

function drawContribution() {
  const arrays = layerArrays(view.layer);
  const terms = ["total"];
  if (stream(view.head) === "relational" && arrays.relation_term) terms.push("relation_term", "symbol_term");
  const columns = terms.map((term) => arrays[term].slice(view.head * length, (view.head + 1) * length));
  const scale = supportScale(Math.max(...columns.map(largest)));
  const headings = ["at", "for", "over", ...terms].map((name) => element("th", {}, name.replace("_", " ")));
  const rows = range(length).map((position) => contributionRow(position, columns, scale));
  const table = element("table", {}, element("tr", {}, ...headings), ...rows);
  const scroller = element("div", { class: "scroll" }, table);
  byId("contribution").replaceChildren(
    element("h2", {}, `Direct contribution of head ${view.layer}.${view.head}`),
    note(model.image ? "In logits, for one class over another." : "In logits, for one next token over another."),
    scroller,
  );
  if (!model.image) scroller.scrollTop = scroller.scrollHeight;
}

function contributionRow(position, columns, scale) {
  const tokens = [model.tokens[position], ...model.rivals[position]];
  const tokenCells = tokens.map((text) => element("td", { class: "token" }, text));
  const values = columns.map((column) => column[position]);
  const valueCells = values.map((value) => element("td", { style: scale.style(value) }, logits(value)));
  return element("tr", asQuery(position), ...tokenCells, ...valueCells);
}

// The chosen layer.

const relationScale = (values) => colourScale(largest(values), areRelationsSigned());

function drawRelations() {
  if (!model.relations) return;
  const controls = [transformMenu()];
  if (model.masked) controls.push(checkbox("masked", "masked"));
  if (stream(view.head) === "relational") controls.push(checkbox("weighted", "weighted by this head's attention"));
  const thumbnails = range(model.relations).map(thumbnail);
  byId("relations").replaceChildren(
    element("h2", {}, capitalised(relationName(view.relation, ` of layer ${view.layer}`))),
    ...controls,
    element("div", { id: "thumbnails", onkeydown: arrowKeys() }, ...thumbnails),
    note("Relational heads share these. Each has its own colour scale."),
    ...comparedMaps((prefix) => relation(view.relation, prefix), relationScale),
  );
}

function transformMenu() {
  const options = TRANSFORMS.map((name) => element("option", { selected: name === view.transform }, name));
  const onchange = (event) => changeView({ transform: event.target.value });
  return element("select", { id: "transform", "aria-label": "Transform", onchange }, ...options);
}

// Make a labelled box that turns one key of the view on and off.
function checkbox(key, label) {
  const onchange = (event) => changeView({ [key]: event.target.checked });
  const box = element("input", { id: key, type: "checkbox", checked: view[key], onchange });
  return element("label", {}, " ", box, label);
}

function thumbnail(index) {
  const map = relation(index);
  const attributes = {
    id: `thumbnail-${index}`,
    "data-relation": index,
    ...choice(index === view.relation),
    onclick: () => changeView({ relation: index }),
  };
  return element("button", attributes, paint(map, relationScale(map)), index);
}

function drawSymbols() {
  const cosines = layerArrays(view.layer).symbols;
  if (!cosines) return;
  const meaning = model.relative
    ? "Symbols depend on the offset from query to key. This is each one's cosine with that of offset 0."
    : "The cosine between two tokens' symbols: 1 means the same symbol.";
  byId("symbols").replaceChildren(
    element("h2", {}, `Symbols of layer ${view.layer}`),
    note(meaning),
    ...tokenMap(cosines, colourScale(1, true)),
  );
}
