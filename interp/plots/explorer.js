"use strict";
// Text only ever enters the page through text nodes and attributes, so it cannot become markup.

const byId = (id) => document.getElementById(id);
const model = JSON.parse(byId("overview").textContent);
const length = model.tokens.length;
const TRANSFORMS = ["raw", "sign", "sigmoid", "softmax"];

function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}
const range = (count) => [...Array(count).keys()];
const note = (text) => element("p", { class: "note" }, text);
const number = (value) => String(Number(value.toPrecision(3))).replace("-", "−");
const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value) || 0), 0) || 1;
const stream = (head) => (head < model.sensory ? "sensory" : "relational");

// Data. A layer is decoded when it is first shown.

function unpack({ unit, data }) {
  const bytes = atob(data);
  const values = new Float32Array(bytes.length / 2);
  for (let index = 0; index < values.length; index++) {
    const half = bytes.charCodeAt(2 * index) | (bytes.charCodeAt(2 * index + 1) << 8);
    const exponent = (half >> 10) & 31;
    const size = exponent ? (1024 + (half & 1023)) * 2 ** (exponent - 25) : (half & 1023) * 2 ** -24;
    values[index] = (half >> 15 ? -size : size) * unit;
  }
  return values;
}

const decoded = new Map();
function arrays(layer) {
  if (!decoded.has(layer)) {
    const packed = Object.entries(JSON.parse(byId(`layer-${layer}`).textContent));
    decoded.set(layer, Object.fromEntries(packed.map(([name, each]) => [name, unpack(each)])));
  }
  return decoded.get(layer);
}

const square = (values, index) => values.slice(index * length * length, (index + 1) * length * length);
const blankFuture = (values) => values.map((value, cell) => (model.masked && cell % length > cell / length ? NaN : value));

function relation(index) {
  let values = square(arrays(view.layer).relations, index);
  if (view.masked) values = blankFuture(values);
  if (view.transform === "sign") values = values.map(Math.sign);
  if (view.transform === "sigmoid") values = values.map((value) => 1 / (1 + Math.exp(-value)));
  for (const query of view.transform === "softmax" ? range(length) : []) {
    const row = values.subarray(query * length, query * length + (view.masked && model.masked ? query + 1 : length));
    const top = Math.max(...row);
    const total = row.reduce((sum, value) => sum + Math.exp(value - top), 0);
    row.set(row.map((value) => Math.exp(value - top) / total));
  }
  if (view.weighted && stream(view.head) === "relational") {
    const pattern = square(arrays(view.layer).patterns, view.head);
    values = values.map((value, cell) => value * pattern[cell]);
  }
  return values;
}

// Colour.

function colourScale(reach, signed) {
  const names = model.palettes[signed ? "signed" : "unsigned"];
  const stops = names.map((name) => [1, 3, 5].map((at) => parseInt(name.slice(at, at + 2), 16)));
  const low = signed ? -reach : 0;
  function rgb(value) {
    if (Number.isNaN(value)) return [255, 255, 255];
    const place = Math.min(1, Math.max(0, (value - low) / (reach - low))) * (stops.length - 1);
    const below = Math.min(Math.floor(place), stops.length - 2);
    return stops[below].map((part, channel) => part + (place - below) * (stops[below + 1][channel] - part));
  }
  const bar = () => element("i", { style: `background:linear-gradient(to right,${names})` });
  return {
    rgb,
    style: (value) => `background:rgb(${rgb(value)});color:${Math.abs(value) > 0.6 * reach ? "#fff" : "#111"}`,
    legend: () => element("div", { class: "legend" }, number(low), bar(), number(reach)),
  };
}

function paint(values, scale) {
  const canvas = element("canvas", { width: length, height: length });
  const image = new ImageData(length, length);
  values.forEach((value, cell) => image.data.set([...scale.rgb(value), 255], 4 * cell));
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// Hovering a token lights up its row everywhere.

const cell = Math.round(Math.min(24, Math.max(10, 460 / length)));

function light(position, message = "") {
  for (const node of document.querySelectorAll("[data-position]")) {
    node.classList.toggle("lit", Number(node.dataset.position) === position);
  }
  for (const node of document.querySelectorAll(".light")) {
    node.hidden = position === null;
    node.style.top = `${position * cell}px`;
  }
  byId("readout").textContent = message || (position === null ? "Hover a token to light up its row." : `position ${position}`);
}
const hoverable = (position) => ({
  "data-position": position,
  onmouseenter: () => light(position),
  onmouseleave: () => light(null),
});
const token = (position, style = false) =>
  element("div", { class: "token", style, title: model.tokens[position], ...hoverable(position) }, model.tokens[position]);

function tokenMap(values, scale) {
  const canvas = paint(values, scale);
  canvas.style.width = canvas.style.height = `${cell * length}px`;
  canvas.addEventListener("mouseleave", () => light(null));
  canvas.addEventListener("mousemove", (event) => {
    const [query, key] = [event.offsetY, event.offsetX].map((at) => Math.min(length - 1, Math.max(0, Math.floor(at / cell))));
    const value = values[query * length + key];
    const pair = `query ${query} “${model.tokens[query]}”, key ${key} “${model.tokens[key]}”`;
    light(query, `${pair}: ${Number.isNaN(value) ? "masked" : number(value)}`);
  });
  const style = `font-size:${Math.min(12, cell - 1)}px;line-height:${cell}px;block-size:${cell}px`;
  const rows = range(length).map((position) => token(position, style));
  const columns = model.tokens.map((text) => element("div", { class: "token", style, title: text }, text));
  const cells = element("div", { class: "cells" }, canvas, element("div", { class: "light", hidden: "", style: `height:${cell}px` }));
  const map = element("div", { class: "map" }, element("div", { class: "rows" }, ...rows), cells, element("div", { class: "columns" }, ...columns));
  return [scale.legend(), map];
}

// The sections.

function drawGrid() {
  const colouring = model.colourings.find((each) => each.key === view.colour);
  const scale = colourScale(largest(colouring.values), true);
  const gap = (head) => ({ class: head === model.sensory && head > 0 && "first-relational" });
  const streams = [["sensory", model.sensory], ["relational", model.heads - model.sensory]].filter(([, count]) => count);
  const rows = range(model.layers).map((layer) => {
    const included = model.included.includes(layer);
    const buttons = range(model.heads).map((head) => {
      const index = layer * model.heads + head;
      const attributes = {
        class: stream(head),
        "data-head": `${layer}.${head}`,
        title: `${stream(head)} head ${layer}.${head}: ${number(colouring.values[index])}${included ? "" : " (its layer is not in this page)"}`,
        style: scale.style(colouring.values[index]),
        disabled: !included && "",
        "aria-pressed": String(layer === view.layer && head === view.head),
        onclick: () => go({ layer, head }),
      };
      return element("td", gap(head), element("button", attributes, colouring.marks?.[index] ? "•" : ""));
    });
    return element("tr", { class: !included && "absent" }, element("th", {}, layer), ...buttons);
  });
  byId("grid").replaceChildren(
    element("tr", {}, element("th"), ...streams.map(([name, count]) => element("th", { colspan: count }, name))),
    element("tr", {}, element("th", {}, "layer"), ...range(model.heads).map((head) => element("th", gap(head), head))),
    ...rows,
  );
  byId("colour").value = view.colour;
  const marks = colouring.marks ? ` Dots mark ${colouring.marked} heads.` : "";
  byId("grid-legend").replaceChildren(scale.legend(), note(`Colour: ${colouring.label}.${marks} Click a head to open it.`));
}

function overlay(title, map, signed) {
  const row = map.subarray(view.patch * length, (view.patch + 1) * length);
  const scale = colourScale(largest(row.subarray(1)), signed);
  const columns = model.image.columns;
  const rows = (length - 1) / columns;
  const patches = range(length - 1).map((index) => {
    const place = [(index % columns) / (columns - 1 || 1), Math.floor(index / columns) / (rows - 1 || 1)];
    const tile = element("i", { style: `background-size:${100 * columns}% ${100 * rows}%;background-position:${100 * place[0]}% ${100 * place[1]}%` });
    const attributes = {
      "data-patch": index + 1,
      "aria-pressed": String(index + 1 === view.patch),
      title: `patch ${model.tokens[index + 1]}: ${number(row[index + 1])}`,
      style: scale.style(row[index + 1]),
      onclick: () => go({ patch: index + 1 }),
    };
    return element("button", attributes, tile);
  });
  const grid = element("div", { class: "patches", style: `grid-template-columns:repeat(${columns},1fr)` }, ...patches);
  return element("figure", {}, element("figcaption", {}, title), grid, scale.legend());
}

function drawImage() {
  if (!model.image) return;
  const pattern = square(arrays(view.layer).patterns, view.head);
  const classToken = { "data-patch": 0, "aria-pressed": String(view.patch === 0), onclick: () => go({ patch: 0 }) };
  byId("image").style.setProperty("--picture", `url(${model.image.address})`);
  byId("image").replaceChildren(
    element("h2", {}, `From ${view.patch ? `patch ${model.tokens[view.patch]}` : "the class token"}, in layer ${view.layer}`),
    element("p", { class: "note" }, "The colour around a patch is its value. Click a patch to make it the source, or ", element("button", classToken, "the class token")),
    overlay(`attention of head ${view.layer}.${view.head}`, pattern, pattern.some((value) => value < 0)),
    ...range(model.relations).map((index) => overlay(`relation ${index}`, relation(index), ["raw", "sign"].includes(view.transform))),
  );
}

function drawPattern() {
  const values = blankFuture(square(arrays(view.layer).patterns, view.head));
  const scale = colourScale(Math.max(1, largest(values)), values.some((value) => value < 0));
  byId("pattern").replaceChildren(
    element("h2", {}, `Attention of ${stream(view.head)} head ${view.layer}.${view.head}`),
    note("Rows are queries, and columns are keys."),
    ...tokenMap(values, scale),
  );
}

function drawContribution() {
  const data = arrays(view.layer);
  const terms = stream(view.head) === "relational" && data.relation_term ? ["total", "relation_term", "symbol_term"] : ["total"];
  const columns = terms.map((name) => data[name].slice(view.head * length, (view.head + 1) * length));
  const scale = colourScale(Math.max(...columns.map(largest)), true);
  const rows = range(length).map((position) => {
    const words = [model.tokens[position], ...model.rivals[position]].map((text) => element("td", { class: "token" }, text));
    const values = columns.map((column) => element("td", { style: scale.style(column[position]) }, column[position].toFixed(3).replace("-", "−")));
    return element("tr", hoverable(position), ...words, ...values);
  });
  const titles = ["at", "for", "over", ...terms].map((name) => element("th", {}, name.replace("_", " ")));
  const table = element("div", { class: "scroll" }, element("table", {}, element("tr", {}, ...titles), ...rows));
  byId("contribution").replaceChildren(
    element("h2", {}, "Its direct contribution"),
    note(model.image ? "In logits, for one class over another." : "In logits, for one next token over another."),
    table,
  );
  if (!model.image) table.scrollTop = table.scrollHeight;
}

function drawRelations() {
  if (!model.relations) return;
  const maps = range(model.relations).map(relation);
  const scaleOf = (values) => colourScale(largest(values), ["raw", "sign"].includes(view.transform));
  const thumbnails = maps.map((values, index) => {
    const attributes = { "data-relation": index, "aria-pressed": String(index === view.relation), onclick: () => go({ relation: index }) };
    return element("button", attributes, paint(values, scaleOf(values)), index);
  });
  const options = TRANSFORMS.map((name) => element("option", { selected: name === view.transform && "" }, name));
  const toggle = (key, label) => {
    const box = { id: key, type: "checkbox", checked: view[key] && "", onchange: (event) => go({ [key]: event.target.checked }) };
    return element("label", {}, " ", element("input", box), label);
  };
  byId("relations").replaceChildren(
    element("h2", {}, `Relation ${view.relation} of layer ${view.layer}`),
    element("select", { id: "transform", "aria-label": "Transform", onchange: (event) => go({ transform: event.target.value }) }, ...options),
    model.masked ? toggle("masked", "masked") : "",
    stream(view.head) === "relational" ? toggle("weighted", "weighted by this head's attention") : "",
    element("div", { id: "thumbnails" }, ...thumbnails),
    note("Relational heads share these. Each has its own colour scale."),
    ...tokenMap(maps[view.relation], scaleOf(maps[view.relation])),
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

// The view lives in the address, so that it can be reloaded, shared and stepped back through.

function strongestHead(colouring) {
  const size = (index) => (model.included.includes(Math.floor(index / model.heads)) ? Math.abs(colouring.values[index]) : -1);
  const index = range(colouring.values.length).reduce((best, each) => (size(each) > size(best) ? each : best));
  return [Math.floor(index / model.heads), index % model.heads];
}

function readAddress() {
  const asked = new URLSearchParams(location.hash.slice(1));
  const colouring = model.colourings.find((each) => each.key === asked.get("colour")) ?? model.colourings[0];
  let [layer, head] = (asked.get("head") ?? "").split(".").map(Number);
  if (!model.included.includes(layer) || !range(model.heads).includes(head)) [layer, head] = strongestHead(colouring);
  return {
    layer,
    head,
    colour: colouring.key,
    relation: range(model.relations).find((index) => String(index) === asked.get("relation")) ?? 0,
    transform: TRANSFORMS.find((name) => name === asked.get("transform")) ?? "raw",
    masked: asked.get("masked") !== "false",
    weighted: asked.get("weighted") === "true",
    ...(model.image && { patch: range(length).find((index) => String(index) === asked.get("patch")) ?? 1 }),
  };
}

function go(changes) {
  const { layer, head, ...rest } = (view = { ...view, ...changes });
  // A frame in a notebook has no address of its own.
  if (location.protocol !== "about:") location.hash = new URLSearchParams({ head: `${layer}.${head}`, ...rest });
  draw();
}

function draw() {
  for (const section of [drawGrid, drawImage, drawPattern, drawContribution, drawRelations, drawSymbols]) section();
  light(null);
}

let view = readAddress();
byId("text").append(...range(length).map((position) => token(position)));
byId("colour").append(...model.colourings.map((each) => element("option", { value: each.key }, `Colour by ${each.key}`)));
byId("colour").addEventListener("change", (event) => go({ colour: event.target.value }));
addEventListener("hashchange", () => {
  if (JSON.stringify(readAddress()) === JSON.stringify(view)) return;
  view = readAddress();
  draw();
});
draw();
