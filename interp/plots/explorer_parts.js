// What the sections are made of: elements, colour scales, tokens and maps.
// Text only ever enters the page through text nodes and attributes, so it cannot become markup.

// Make an element. An attribute such as `onclick` is a listener. One that is true is set, and one that is false is not.
function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value === true) node.setAttribute(name, "");
    else if (value !== false) node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

const note = (...text) => element("p", { class: "note" }, ...text);
const capitalised = (text) => text[0].toUpperCase() + text.slice(1);
const number = (value) => String(Number(value.toPrecision(3))).replaceAll("-", "−");
const numberOrMasked = (value) => (Number.isNaN(value) ? "masked" : number(value));
const clamp = (value, least, most) => Math.min(most, Math.max(least, value));
const hasNegative = (values) => values.some((value) => value < 0);

function logits(value) {
  const text = value.toFixed(3);
  return text === "-0.000" ? "0.000" : text.replace("-", "−");
}

// Give the largest size among the values that are not blank. If that is zero, give 1, so that a scale has a range.
function largest(values) {
  const size = values.reduce((most, value) => Math.max(most, Math.abs(value) || 0), 0);
  return size || 1;
}

// Colour.

function isDark(rgb) {
  const [red, green, blue] = rgb.map((part) => (part / 255) ** 2.2);
  return 0.2126 * red + 0.7152 * green + 0.0722 * blue < 0.18; // where white and black contrast with it equally
}

const hexToRgb = (hex) => [1, 3, 5].map((start) => parseInt(hex.slice(start, start + 2), 16));

// Green supports the answer everywhere. `sign` is that of a value which does.
function supportScale(reach, sign = 1) {
  const palette = [...model.palettes.support];
  if (sign < 0) palette.reverse();
  return colourScale(reach, true, palette);
}

// Make a scale that ends at `reach`, and starts at zero or, if it is `signed`, at minus that.
function colourScale(reach, signed, palette = model.palettes[signed ? "signed" : "unsigned"]) {
  const stops = palette.map(hexToRgb);
  const low = signed ? -reach : 0;

  function rgb(value) {
    if (Number.isNaN(value)) return [255, 255, 255];
    const place = clamp((value - low) / (reach - low), 0, 1) * (stops.length - 1);
    const below = Math.min(Math.floor(place), stops.length - 2);
    const shareOfAbove = place - below;
    return stops[below].map((part, channel) => part + shareOfAbove * (stops[below + 1][channel] - part));
  }

  function style(value) {
    const background = rgb(value);
    const ink = isDark(background) ? "#fff" : "#000";
    return `background:rgb(${background});color:${ink}`;
  }

  function legend() {
    const bar = element("i", { style: `background:linear-gradient(to right,${palette})` });
    return element("div", { class: "legend" }, number(low), bar, number(reach));
  }

  return { rgb, style, legend };
}

// Paint a map on a new canvas, with one pixel for each cell.
function paint(map, scale) {
  const canvas = element("canvas", { width: length, height: length });
  const image = new ImageData(length, length);
  map.forEach((value, cell) => image.data.set([...scale.rgb(value), 255], 4 * cell));
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// Hovering a token lights it up everywhere as a query. Hovering a cell lights up its key too.

const mapSize = model.donor ? 220 : 400; // pixels
const cellSize = Math.round(clamp(mapSize / length, 10, 24));

// Light up a query and a key, and read out the value of their cell. With no arguments, put every light out.
function light(query = null, key = null, value = null, tokens = model.tokens) {
  for (const node of document.querySelectorAll("[data-position]")) {
    node.classList.toggle("lit", Number(node.dataset.position) === query);
  }
  for (const node of document.querySelectorAll("[data-key]")) {
    node.classList.toggle("lit-key", Number(node.dataset.key) === key);
  }
  moveOutlines(".light", "top", query);
  moveOutlines(".light-key", "left", key);
  byId("readout").replaceChildren(...readout(query, key, value, tokens));
}

function moveOutlines(selector, side, position) {
  for (const node of document.querySelectorAll(selector)) {
    node.hidden = position === null;
    node.style[side] = `${position * cellSize}px`;
  }
}

function readout(query, key, value, tokens) {
  function named(role, position, className) {
    return element("span", { class: className }, `${role} ${position} “${tokens[position]}”`);
  }
  if (query === null) return ["Click a token to look from it. Hover a cell of a map to light up its query and its key."];
  if (key === null) return [named("position", query, "lit")];
  return [named("query", query, "lit"), ", ", named("key", key, "lit-key"), `: ${numberOrMasked(value)}`];
}

// These give the attributes of an element that is lit up as a query, and of one that is lit up as a key.

function asQuery(position) {
  return { "data-position": position, onmouseenter: () => light(position), onmouseleave: () => light() };
}

function asKey(position) {
  return { "data-key": position };
}

// Maps.

function mapCanvas(map, scale, tokens) {
  const positionAt = (pixels) => clamp(Math.floor(pixels / cellSize), 0, length - 1);
  const canvas = paint(map, scale);
  canvas.style.height = `${cellSize * length}px`;
  canvas.style.width = `${cellSize * length}px`;
  canvas.addEventListener("mouseleave", () => light());
  canvas.addEventListener("click", (event) => changeView({ query: positionAt(event.offsetY) }));
  canvas.addEventListener("mousemove", (event) => {
    const query = positionAt(event.offsetY);
    const key = positionAt(event.offsetX);
    light(query, key, map[query * length + key], tokens);
  });
  return canvas;
}

function mapLabels(tokens, attributesAt) {
  const style = `font-size:${Math.min(12, cellSize - 1)}px;line-height:${cellSize}px;block-size:${cellSize}px`;
  return tokens.map((text, position) => {
    const attributes = { class: "token", style, title: text, ...attributesAt(position) };
    return element("div", attributes, text);
  });
}

// Give the elements of a map whose rows and columns are labelled by tokens: its legend, and the map itself.
function tokenMap(map, scale, tokens = model.tokens) {
  const rowOutline = element("div", { class: "light", hidden: true, style: `height:${cellSize}px` });
  const columnOutline = element("div", { class: "light-key", hidden: true, style: `width:${cellSize}px` });
  const labelledMap = element(
    "div",
    { class: "map" },
    element("div", { class: "rows" }, ...mapLabels(tokens, asQuery)),
    element("div", { class: "cells" }, mapCanvas(map, scale, tokens), rowOutline, columnOutline),
    element("div", { class: "columns" }, ...mapLabels(tokens, asKey)),
  );
  return [scale.legend(), labelledMap];
}

// Give the elements of the text's map or, with a donor, of the maps of both and of their difference.
// `mapOf` takes the prefix of an array's name, and `scaleOf` takes the values to show.
function comparedMaps(mapOf, scaleOf) {
  const textMap = mapOf("");
  if (!model.donor) return tokenMap(textMap, scaleOf(textMap));

  const donorMap = mapOf(DONOR);
  const sharedScale = scaleOf([...textMap, ...donorMap]);
  const difference = textMap.map((value, cell) => value - donorMap[cell]);
  const differenceScale = colourScale(largest(difference), true);
  const pairedTokens = model.tokens.map((token, position) => {
    const donorToken = model.donor.tokens[position];
    return token === donorToken ? token : `${token}/${donorToken}`;
  });
  const panel = (className, title, parts) => element("div", { class: className }, element("b", {}, title), ...parts);
  const panels = [
    panel("own", "The text", tokenMap(textMap, sharedScale)),
    panel("donated", "The donor", tokenMap(donorMap, sharedScale, model.donor.tokens)),
    panel("difference", "The text less the donor", tokenMap(difference, differenceScale, pairedTokens)),
  ];
  return [element("div", { class: "line" }, ...panels)];
}

// Buttons of which one is chosen. Tab stops at that one alone, and the arrow keys move the choice.

const choice = (isChosen) => ({ "aria-pressed": String(isChosen), tabindex: isChosen ? 0 : -1 });

function markChosen(group, id) {
  for (const button of group.querySelectorAll("button")) {
    const attributes = choice(button.id === id);
    for (const [name, value] of Object.entries(attributes)) button.setAttribute(name, value);
  }
}

function arrowKeys(rowLength = 1) {
  const steps = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -rowLength, ArrowDown: rowLength };
  return (event) => {
    const step = steps[event.key];
    if (!step || event.altKey || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    const buttons = [...event.currentTarget.querySelectorAll("button:enabled")];
    const next = buttons[buttons.indexOf(event.target) + step];
    next?.focus();
    next?.click();
  };
}
