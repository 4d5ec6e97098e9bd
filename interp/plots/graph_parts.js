// The graph's data, and the small parts that the rest of the page is made of. Users' text is only ever set as text.
"use strict";

const graph = JSON.parse(document.getElementById("data").textContent);
const nodes = graph.nodes.map(node => ({ ...node, inputs: [], outputs: [] })); // the most influential first
const edges = graph.edges.map(([sender, receiver, weight]) => ({
  sender: nodes[sender],
  receiver: nodes[receiver],
  weight,
}));
for (const edge of edges) {
  edge.sender.outputs.push(edge);
  edge.receiver.inputs.push(edge);
}
const nodesByName = new Map(nodes.map(node => [node.name, node]));
const tokens = nodes.filter(node => node.kind === "token").sort((a, b) => a.position - b.position);
const logits = nodes.filter(node => node.kind === "logit");
const innerNodes = nodes.filter(node => node.layer !== null);

const BLUE = [0, 114, 178];
const VERMILION = [213, 94, 0];
const PURPLE = [106, 81, 163];

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function number(value) {
  if (value === null) return "not measured";
  const size = Math.abs(value);
  const text = size > 0 && size < 0.0095 ? value.toExponential(1) : value.toFixed(size < 100 ? 2 : 0);
  return text.replaceAll("-", "−");
}

function percent(share) {
  return `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
}

// Give an element a colour, from white at a strength of 0 to the full colour at 1.
function tint(element, colour, strength) {
  const channels = colour.map(channel => Math.round(255 + (channel - 255) * strength));
  element.style.background = `rgb(${channels.join(",")})`;
  element.style.color = strength > 0.7 ? "#fff" : "#222";
}

function describe(node) {
  const token = `“${node.token}” at ${node.position}`;
  if (node.kind === "logit") return `logit of “${node.token}”`;
  if (node.kind === "token") return `token ${token}`;
  if (node.kind === "feature") return `feature ${node.layer}:${node.unit}, on ${token}`;
  return `${node.kind} of layer ${node.layer}, on ${token}`;
}

// Make a table from rows of text or elements. Each row's last cell is a number.
function table(rows, headings = []) {
  const body = rows.map(cells => make("tr", {}, ...cells.map(cell => make("td", {}, cell))));
  const head = make("tr", {}, ...headings.map(heading => make("th", {}, heading)));
  return make("table", {}, headings.length ? make("thead", {}, head) : "", make("tbody", {}, ...body));
}

function note(text) {
  return make("p", { className: "note" }, text);
}
