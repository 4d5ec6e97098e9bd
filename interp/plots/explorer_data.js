// The explorer's numbers. The scripts named explorer*.js are joined into one, which begins here.
"use strict";

const byId = (id) => document.getElementById(id);
const range = (count) => [...Array(count).keys()];
const model = JSON.parse(byId("overview").textContent);
const length = model.tokens.length;
const TRANSFORMS = ["raw", "sign", "sigmoid", "softmax"];

const stream = (head) => (head < model.sensory ? "sensory" : "relational");
const hasRelationalHeads = model.sensory < model.heads;
const headName = (layer, head) => `${hasRelationalHeads ? `${stream(head)} ` : ""}head ${layer}.${head}`;
const isWeighted = () => view.weighted && stream(view.head) === "relational";

// A layer's maps are decoded when it is first shown.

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
const attention = (prefix = "") => blankFuture(square(arrays(view.layer)[`${prefix}patterns`], view.head));
const fromQuery = (map) => map.subarray(view.query * length, (view.query + 1) * length);

function relation(index, prefix = "") {
  let values = square(arrays(view.layer)[`${prefix}relations`], index);
  if (view.masked) values = blankFuture(values);
  if (view.transform === "sign") values = values.map(Math.sign);
  if (view.transform === "sigmoid") values = values.map((value) => 1 / (1 + Math.exp(-value)));
  for (const query of view.transform === "softmax" ? range(length) : []) {
    const row = values.subarray(query * length, query * length + (view.masked && model.masked ? query + 1 : length));
    const top = Math.max(...row);
    const total = row.reduce((sum, value) => sum + Math.exp(value - top), 0);
    row.set(row.map((value) => Math.exp(value - top) / total));
  }
  if (isWeighted()) {
    const pattern = square(arrays(view.layer)[`${prefix}patterns`], view.head);
    values = values.map((value, cell) => value * pattern[cell]);
  }
  return values;
}

// What `relation` does to the values, in words.
function relationName(index, place = "") {
  const transform = view.transform === "raw" ? "" : `${view.transform} of `;
  const mask = model.masked && !view.masked ? ", unmasked" : "";
  const weight = isWeighted() ? `, weighted by the attention of head ${view.layer}.${view.head}` : "";
  return `${transform}relation ${index}${place}${mask}${weight}`;
}
