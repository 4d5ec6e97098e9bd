// What the sections are made of: elements, colour scales, tokens and maps.
// Text only ever enters the page through text nodes and attributes, so it cannot become markup.

function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}
const note = (...text) => element("p", { class: "note" }, ...text);
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
const number = (value) => String(Number(value.toPrecision(3))).replaceAll("-", "−");
const logits = (value) => value.toFixed(3).replace(/^-(?=0\.000)/, "").replace("-", "−");
const largest = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value) || 0), 0) || 1;
const hasNegative = (values) => values.some((value) => value < 0);

// Colour.

function isDark(rgb) {
  const [red, green, blue] = rgb.map((part) => (part / 255) ** 2.2);
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue < 0.18; // where white and black contrast with it equally
}

// Green supports the answer everywhere. `sign` is that of a value which does.
const supportScale = (reach, sign = 1) => colourScale(reach, true, sign > 0 ? model.palettes.support : [...model.palettes.support].reverse());

function colourScale(reach, signed, names = model.palettes[signed ? "signed" : "unsigned"]) {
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
    style: (value) => `background:rgb(${rgb(value)});color:${isDark(rgb(value)) ? "#fff" : "#000"}`,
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

// Hovering a token lights it up everywhere as a query. Hovering a cell lights up its key too.

const cell = Math.round(Math.min(24, Math.max(10, (model.donor ? 220 : 400) / length)));

function light(query = null, key = null, value = null, tokens = model.tokens) {
  for (const node of document.querySelectorAll("[data-position]")) node.classList.toggle("lit", Number(node.dataset.position) === query);
  for (const node of document.querySelectorAll("[data-key]")) node.classList.toggle("lit-key", Number(node.dataset.key) === key);
  for (const [selector, side, position] of [[".light", "top", query], [".light-key", "left", key]]) {
    for (const node of document.querySelectorAll(selector)) {
      node.hidden = position === null;
      node.style[side] = `${position * cell}px`;
    }
  }
  const named = (role, position, kind) => element("span", { class: kind }, `${role} ${position} “${tokens[position]}”`);
  const readout = byId("readout");
  if (query === null) readout.replaceChildren("Click a token to look from it. Hover a cell of a map to light up its query and its key.");
  else if (key === null) readout.replaceChildren(named("position", query, "lit"));
  else readout.replaceChildren(named("query", query, "lit"), ", ", named("key", key, "lit-key"), `: ${Number.isNaN(value) ? "masked" : number(value)}`);
}

const hoverable = (position) => ({ "data-position": position, onmouseenter: () => light(position), onmouseleave: () => light() });

function tokenMap(values, scale, tokens = model.tokens) {
  const canvas = paint(values, scale);
  const under = (event) => [event.offsetY, event.offsetX].map((at) => Math.min(length - 1, Math.max(0, Math.floor(at / cell))));
  canvas.style.width = canvas.style.height = `${cell * length}px`;
  canvas.addEventListener("mouseleave", () => light());
  canvas.addEventListener("click", (event) => go({ query: under(event)[0] }));
  canvas.addEventListener("mousemove", (event) => {
    const [query, key] = under(event);
    light(query, key, values[query * length + key], tokens);
  });
  const style = `font-size:${Math.min(12, cell - 1)}px;line-height:${cell}px;block-size:${cell}px`;
  const labels = (more) => tokens.map((text, position) => element("div", { class: "token", style, title: text, ...more(position) }, text));
  const lights = [["light", "height"], ["light-key", "width"]].map(([kind, size]) => element("div", { class: kind, hidden: "", style: `${size}:${cell}px` }));
  const map = element(
    "div",
    { class: "map" },
    element("div", { class: "rows" }, ...labels(hoverable)),
    element("div", { class: "cells" }, canvas, ...lights),
    element("div", { class: "columns" }, ...labels((position) => ({ "data-key": position }))),
  );
  return [scale.legend(), map];
}

// A map of the text or, with a donor, the maps of both and their difference. `of` takes the prefix of an array's name.
function compared(of, scaleOf) {
  const own = of("");
  if (!model.donor) return tokenMap(own, scaleOf(own));
  const donated = of("donor_");
  const difference = own.map((value, cell) => value - donated[cell]);
  const both = model.tokens.map((text, position) => (text === model.donor.tokens[position] ? text : `${text}/${model.donor.tokens[position]}`));
  const scale = scaleOf([...own, ...donated]);
  const maps = [
    ["own", "The text", own, scale, model.tokens],
    ["donated", "The donor", donated, scale, model.donor.tokens],
    ["difference", "The text less the donor", difference, colourScale(largest(difference), true), both],
  ];
  const panels = maps.map(([kind, title, ...map]) => element("div", { class: kind }, element("b", {}, title), ...tokenMap(...map)));
  return [element("div", { class: "line" }, ...panels)];
}

// Buttons of which one is chosen. Tab stops at that one alone, and the arrow keys move the choice.

const choice = (chosen) => ({ "aria-pressed": String(chosen), tabindex: chosen ? 0 : -1 });

function markChosen(group, id) {
  for (const button of group.querySelectorAll("button")) {
    for (const [name, value] of Object.entries(choice(button.id === id))) button.setAttribute(name, value);
  }
}

function arrowKeys(rowLength = 1) {
  return (event) => {
    const step = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -rowLength, ArrowDown: rowLength }[event.key];
    if (!step || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const buttons = [...event.currentTarget.querySelectorAll("button:enabled")];
    const next = buttons[buttons.indexOf(event.target) + step];
    next?.focus();
    next?.click();
  };
}
