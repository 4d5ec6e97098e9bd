// The sections that say where the chosen head looks and what it writes, and what its layer's relations and symbols are.

// Built once, so that a long text keeps its scroll position.
function buildText() {
  const tokens = model.tokens.map((text, position) => {
    const hover = { ...hoverable(position), "data-key": position };
    return element("button", { id: `token-${position}`, class: "token", ...hover, onclick: () => go({ query: position }) }, text);
  });
  byId("text").append(...tokens);
  const donated = (model.donor?.tokens ?? []).map((text, position) => element("span", { id: `donor-token-${position}`, class: "token" }, text));
  if (model.donor) byId("text").append(element("div", { id: "donor" }, ...donated, element("span", { class: "note" }, "(the donor)")));
  byId("text").addEventListener("keydown", arrowKeys());
}

function drawText() {
  const row = fromQuery(attention());
  const rows = { token: row, ...(model.donor && { "donor-token": fromQuery(attention("donor_")) }) };
  const scale = colourScale(Math.max(...Object.values(rows).map(largest)), hasNegative(row));
  for (const [prefix, values] of Object.entries(rows)) {
    values.forEach((value, position) => {
      const masked = Number.isNaN(value);
      const token = byId(`${prefix}-${position}`);
      token.style.cssText = masked ? "" : scale.style(value);
      token.title = `position ${position}: ${masked ? "masked" : number(value)}`;
    });
  }
  markChosen(byId("text"), `token-${view.query}`);
  const caption = `Where ${headName(view.layer, view.head)} looks from “${model.tokens[view.query]}” (position ${view.query})`;
  byId("tint").replaceChildren(element("b", {}, caption), scale.legend());
}

function overlay(id, title, map, signed) {
  const row = fromQuery(map);
  const scale = colourScale(largest(row.subarray(1)), signed);
  const columns = model.image.columns;
  const rows = (length - 1) / columns;
  const patches = range(length - 1).map((index) => {
    const place = [(index % columns) / (columns - 1 || 1), Math.floor(index / columns) / (rows - 1 || 1)];
    const tile = element("i", { style: `background-size:${100 * columns}% ${100 * rows}%;background-position:${100 * place[0]}% ${100 * place[1]}%` });
    const attributes = {
      id: `${id}-patch-${index + 1}`,
      "data-patch": index + 1,
      ...choice(index + 1 === view.query),
      tabindex: index + 1 === (view.query || 1) ? 0 : -1, // while the class token is the source, Tab stops at the first patch
      title: `patch ${model.tokens[index + 1]}: ${number(row[index + 1])}`,
      style: scale.style(row[index + 1]),
      onclick: () => go({ query: index + 1 }),
    };
    return element("button", attributes, tile);
  });
  const grid = element("div", { class: "patches", style: `grid-template-columns:repeat(${columns},1fr)`, onkeydown: arrowKeys(columns) }, ...patches);
  return element("figure", {}, element("figcaption", {}, title), grid, scale.legend());
}

function drawImage() {
  if (!model.image) return;
  const pattern = attention();
  const classToken = { id: "class-token", "data-patch": 0, "aria-pressed": String(view.query === 0), onclick: () => go({ query: 0 }) };
  byId("image").style.setProperty("--picture", `url(${model.image.address})`);
  byId("image").replaceChildren(
    element("h2", {}, `From ${view.query ? `patch ${model.tokens[view.query]}` : "the class token"}, in layer ${view.layer}`),
    element("p", { class: "note" }, "The colour around a patch is its value. Click a patch to make it the source, or ", element("button", classToken, "the class token")),
    overlay("attention", `attention of head ${view.layer}.${view.head}`, pattern, hasNegative(pattern)),
    ...range(model.relations).map((index) => overlay(`relation-${index}`, relationName(index), relation(index), ["raw", "sign"].includes(view.transform))),
  );
}

function drawPattern() {
  byId("pattern").replaceChildren(
    element("h2", {}, `Attention of ${headName(view.layer, view.head)}`),
    note("Rows are queries, and columns are keys."),
    ...compared(attention, (values) => colourScale(Math.max(1, largest(values)), hasNegative(values))),
  );
}

function drawContribution() {
  const data = arrays(view.layer);
  const terms = stream(view.head) === "relational" && data.relation_term ? ["total", "relation_term", "symbol_term"] : ["total"];
  const columns = terms.map((name) => data[name].slice(view.head * length, (view.head + 1) * length));
  const scale = supportScale(Math.max(...columns.map(largest)));
  const rows = range(length).map((position) => {
    const words = [model.tokens[position], ...model.rivals[position]].map((text) => element("td", { class: "token" }, text));
    const values = columns.map((column) => element("td", { style: scale.style(column[position]) }, logits(column[position])));
    return element("tr", hoverable(position), ...words, ...values);
  });
  const titles = ["at", "for", "over", ...terms].map((name) => element("th", {}, name.replace("_", " ")));
  const table = element("div", { class: "scroll" }, element("table", {}, element("tr", {}, ...titles), ...rows));
  byId("contribution").replaceChildren(
    element("h2", {}, `Direct contribution of head ${view.layer}.${view.head}`),
    note(model.image ? "In logits, for one class over another." : "In logits, for one next token over another."),
    table,
  );
  if (!model.image) table.scrollTop = table.scrollHeight;
}

function drawRelations() {
  if (!model.relations) return;
  const maps = range(model.relations).map((index) => relation(index));
  const scaleOf = (values) => colourScale(largest(values), ["raw", "sign"].includes(view.transform));
  const thumbnails = maps.map((values, index) => {
    const attributes = { id: `thumbnail-${index}`, "data-relation": index, ...choice(index === view.relation), onclick: () => go({ relation: index }) };
    return element("button", attributes, paint(values, scaleOf(values)), index);
  });
  const options = TRANSFORMS.map((name) => element("option", { selected: name === view.transform && "" }, name));
  const toggle = (key, label) => {
    const box = { id: key, type: "checkbox", checked: view[key] && "", onchange: (event) => go({ [key]: event.target.checked }) };
    return element("label", {}, " ", element("input", box), label);
  };
  byId("relations").replaceChildren(
    element("h2", {}, capitalised(relationName(view.relation, ` of layer ${view.layer}`))),
    element("select", { id: "transform", "aria-label": "Transform", onchange: (event) => go({ transform: event.target.value }) }, ...options),
    model.masked ? toggle("masked", "masked") : "",
    stream(view.head) === "relational" ? toggle("weighted", "weighted by this head's attention") : "",
    element("div", { id: "thumbnails", onkeydown: arrowKeys() }, ...thumbnails),
    note("Relational heads share these. Each has its own colour scale."),
    ...compared((prefix) => relation(view.relation, prefix), scaleOf),
  );
}

function drawSymbols() {
  const values = arrays(view.layer).symbols;
  if (!values) return;
  const meaning = model.relative
    ? "Symbols depend on the offset from query to key. This is each one's cosine with that of offset 0."
    : "The cosine between two tokens' symbols: 1 means the same symbol.";
  byId("symbols").replaceChildren(element("h2", {}, `Symbols of layer ${view.layer}`), note(meaning), ...tokenMap(values, colourScale(1, true)));
}
