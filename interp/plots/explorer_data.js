// The explorer's numbers. The scripts named explorer*.js are joined into one, which begins here.
// A map is a flat array of [query, key], with NaN in its blank cells.
"use strict";

const byId = (id) => document.getElementById(id);
const range = (count) => [...Array(count).keys()];
const model = JSON.parse(byId("overview").textContent);
const length = model.tokens.length;
const TRANSFORMS = ["raw", "sign", "sigmoid", "softmax"];
const DONOR = "donor_"; // the prefix of the names of the donor's arrays

const hasRelationalHeads = model.sensory < model.heads;
const isIncluded = (layer) => model.included.includes(layer);
const areRelationsSigned = () => view.transform === "raw" || view.transform === "sign";
const differsInDonor = (position) => model.donor !== null && model.donor.differs[position];

// Heads and relations are units. A unit has a `layer`, an `index` in that layer, and a `name` such as "2.4".
function listUnits(layers, unitsPerLayer) {
  return layers.flatMap((layer) => {
    return range(unitsPerLayer).map((index) => ({ layer, index, name: `${layer}.${index}` }));
  });
}

const everyHead = listUnits(range(model.layers), model.heads);
const includedHeads = everyHead.filter((head) => isIncluded(head.layer));
const includedRelations = listUnits(model.included, model.relations);
const chosenHead = () => everyHead.find((head) => head.name === view.head);
const chosenRelation = () => includedRelations.find((relation) => relation.name === view.relation);
const relationsOf = (layer) => includedRelations.filter((relation) => relation.layer === layer);
const stream = (head) => (head.index < model.sensory ? "sensory" : "relational");
const headName = (head) => (hasRelationalHeads ? `${stream(head)} head ${head.name}` : `head ${head.name}`);
const relationName = (relation) => `relation ${relation.index} of layer ${relation.layer}`;

// Half precision has a sign bit, five bits of exponent, and ten of fraction.
function fromHalfPrecision(bits) {
  const isNegative = bits >> 15;
  const exponent = (bits >> 10) & 31;
  const fraction = bits & 1023;
  const size = exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24;
  return isNegative ? -size : size;
}

function unpack({ unit, data }) {
  const bytes = atob(data);
  const values = new Float32Array(bytes.length / 2);
  for (let index = 0; index < values.length; index++) {
    const lowByte = bytes.charCodeAt(2 * index);
    const highByte = bytes.charCodeAt(2 * index + 1);
    values[index] = fromHalfPrecision(lowByte | (highByte << 8)) * unit;
  }
  return values;
}

// A layer's arrays are decoded when it is first shown.
const decodedLayers = new Map();
function layerArrays(layer) {
  if (!decodedLayers.has(layer)) {
    const packedArrays = JSON.parse(byId(`layer-${layer}`).textContent);
    const arrays = {};
    for (const [name, packed] of Object.entries(packedArrays)) arrays[name] = unpack(packed);
    decodedLayers.set(layer, arrays);
  }
  return decodedLayers.get(layer);
}

// Copy one head's or one relation's map out of an array of its layer.
function copyMap(arrayName, unit) {
  const cells = length * length;
  return layerArrays(unit.layer)[arrayName].slice(unit.index * cells, (unit.index + 1) * cells);
}

function blankFuture(map) {
  if (!model.masked) return map;
  return map.map((value, cell) => {
    const query = Math.floor(cell / length);
    const key = cell % length;
    return key > query ? NaN : value;
  });
}

const attention = (prefix = "") => blankFuture(copyMap(`${prefix}patterns`, chosenHead()));
const fromQuery = (map) => map.subarray(view.query * length, (view.query + 1) * length);

// Replace each row of a map by its softmax over the keys that are shown.
function softmaxInPlace(map) {
  for (const query of range(length)) {
    const shownKeys = view.masked && model.masked ? query + 1 : length;
    const row = map.subarray(query * length, query * length + shownKeys);
    const top = Math.max(...row);
    const total = row.reduce((sum, value) => sum + Math.exp(value - top), 0);
    row.set(row.map((value) => Math.exp(value - top) / total));
  }
}

// Give a relation's map, masked, transformed and weighted as the view says.
function relationMap(relation, prefix = "") {
  let map = copyMap(`${prefix}relations`, relation);
  if (view.masked) map = blankFuture(map);
  if (view.transform === "sign") map = map.map(Math.sign);
  if (view.transform === "sigmoid") map = map.map((value) => 1 / (1 + Math.exp(-value)));
  if (view.transform === "softmax") softmaxInPlace(map);
  if (view.weighted) {
    const pattern = copyMap(`${prefix}patterns`, weightingHead());
    map = map.map((value, cell) => value * pattern[cell]);
  }
  return map;
}

// Say in words what `relationMap` gives.
function relationMapName(relation) {
  const transform = view.transform === "raw" ? "" : `${view.transform} of `;
  const mask = model.masked && !view.masked ? ", unmasked" : "";
  const weight = view.weighted ? `, weighted by the attention of head ${weightingHead().name}` : "";
  return `${transform}${relationName(relation)}${mask}${weight}`;
}
