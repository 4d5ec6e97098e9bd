// Maps whose rows and columns are tokens, and the line that reads out what is pointed at or tapped.

// These sizes are in pixels.
const PHONE_WIDTH = 600; // up to which the style sheet stacks the sections
const PAGE_MARGINS = 32;
const ROOM_FOR_LIST = 270;
const ROOM_FOR_LABELS = 70;

// Size the cells so that a map fits the window, or so that the three maps of a comparison stand side by side.
function fittedCellSize() {
  const mapsAbreast = model.donor ? 3 : 1;
  const room = innerWidth > PHONE_WIDTH ? (innerWidth - ROOM_FOR_LIST) / mapsAbreast : innerWidth - PAGE_MARGINS;
  const mapSize = Math.min(room - ROOM_FOR_LABELS, model.donor ? 260 : 400);
  return Math.floor(clamp(mapSize / length, 10, 24));
}

let cellSize = fittedCellSize();
const tokenClass = (position) => (differsInDonor(position) ? "token differs" : "token");

// The first token can be left out as a key. It is then grey and sets no scale, and its values can still be read out.

const LEFT_OUT_RGB = [205, 205, 205];
const isLeftOut = (key) => key === 0 && !view.first;
const colouredValues = (rows) => rows.filter((_, cell) => !isLeftOut(cell % length));

// Paint a map on a new canvas, with one pixel for each cell.
function paint(map, scale) {
  const canvas = element("canvas", { width: length, height: length });
  const image = new ImageData(length, length);
  map.forEach((value, cell) => {
    const rgb = isLeftOut(cell % length) ? LEFT_OUT_RGB : scale.rgb(value);
    image.data.set([...rgb, 255], 4 * cell);
  });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

// Pointing at a token lights it up everywhere as a query. Pointing at a cell lights up its key too.

const readOut = (content) => byId("readout").replaceChildren(content);

// Light up a query and a key. Null puts a light out.
function light(query, key) {
  for (const node of document.querySelectorAll("[data-position]")) {
    node.classList.toggle("lit", Number(node.dataset.position) === query);
  }
  for (const node of document.querySelectorAll("[data-key]")) {
    node.classList.toggle("lit-key", Number(node.dataset.key) === key);
  }
  moveOutlines(".light", "top", query);
  moveOutlines(".light-key", "left", key);
}

function moveOutlines(selector, side, position) {
  for (const node of document.querySelectorAll(selector)) {
    node.hidden = position === null;
    node.style[side] = `${position * cellSize}px`;
  }
}

function pointAtNothing() {
  light(null, null);
  readOut("Choose a token to look from it. Point at a cell, or tap it, for its value.");
}

function pointAtToken(position) {
  light(position, null);
  readOut(element("span", { class: "lit" }, `position ${position} “${model.tokens[position]}”`));
}

function pointAtCell(cell) {
  light(cell.query, cell.key);
  readOut(describeCell(cell));
}

function describeCell({ query, key, value, tokens, mapName }) {
  const queryName = element("span", { class: "lit" }, `query ${query} “${tokens[query]}”`);
  const keyName = element("span", { class: "lit-key" }, `key ${key} “${tokens[key]}”`);
  return element("span", {}, queryName, ", ", keyName, `, in ${mapName}: `, element("b", {}, numberOrMasked(value)));
}

// A finger cannot hover, so a click reads out the title of what it hit, once any drawing that it causes is done.
function readOutTitle(event) {
  const title = event.target.closest("[title]")?.title;
  if (title) setTimeout(() => readOut(title));
}

// These give the attributes of an element that is lit up as a query, and of one that is lit up as a key.

function asQuery(position) {
  return { "data-position": position, onmouseenter: () => pointAtToken(position), onmouseleave: pointAtNothing };
}

function asKey(position) {
  return { "data-key": position };
}

// Maps.

function mapCanvas(mapName, map, scale, tokens) {
  const positionAt = (pixels) => clamp(Math.floor(pixels / cellSize), 0, length - 1);

  function cellAt(event) {
    const query = positionAt(event.offsetY);
    const key = positionAt(event.offsetX);
    return { query, key, value: map[query * length + key], tokens, mapName };
  }

  const canvas = paint(map, scale);
  canvas.style.height = `${cellSize * length}px`;
  canvas.style.width = `${cellSize * length}px`;
  canvas.addEventListener("mouseleave", pointAtNothing);
  canvas.addEventListener("mousemove", (event) => pointAtCell(cellAt(event)));
  canvas.addEventListener("click", (event) => {
    const cell = cellAt(event);
    changeView({ query: cell.query });
    pointAtCell(cell);
  });
  return canvas;
}

function mapLabels(tokens, attributesAt) {
  const style = `font-size:${Math.min(12, cellSize - 1)}px;line-height:${cellSize}px;block-size:${cellSize}px`;
  return tokens.map((text, position) => {
    const attributes = { class: tokenClass(position), style, title: text, ...attributesAt(position) };
    return element("div", attributes, text);
  });
}

// Give the elements of a map: its legend, and the map itself. `mapName` is what the readout calls it.
function tokenMap(id, mapName, map, scale, tokens = model.tokens) {
  const rowOutline = element("div", { class: "light", hidden: true, style: `height:${cellSize}px` });
  const columnOutline = element("div", { class: "light-key", hidden: true, style: `width:${cellSize}px` });
  const labelledMap = element(
    "div",
    { class: "map" },
    element("div", { class: "rows" }, ...mapLabels(tokens, asQuery)),
    element("div", { class: "cells" }, mapCanvas(mapName, map, scale, tokens), rowOutline, columnOutline),
    element("div", { class: "corner" }),
    element("div", { class: "columns" }, ...mapLabels(tokens, asKey)),
  );
  return [scale.legend(), element("div", { id: `map-${id}`, class: "sideways" }, labelledMap)];
}

// Give the elements of the text's map or, with a donor, of the maps of both and of their difference.
// `mapOf` takes the prefix of an array's name, and `scaleOf` takes the values to show.
function comparedMaps(kind, mapOf, scaleOf) {
  const textMap = mapOf("");
  if (!model.donor) return tokenMap(kind, `the ${kind}`, textMap, scaleOf(colouredValues(textMap)));

  const donorMap = mapOf(DONOR);
  const sharedScale = scaleOf(colouredValues([...textMap, ...donorMap]));
  const difference = textMap.map((value, cell) => value - donorMap[cell]);
  // The difference's scale is no finer than that of the maps, so a small difference is pale.
  const differenceScale = colourScale(largest(colouredValues(difference), sharedScale.reach), true);
  const pairedTokens = model.tokens.map((token, position) => {
    return differsInDonor(position) ? `${token}/${model.donor.tokens[position]}` : token;
  });

  function panel(className, title, mapName, map, scale, tokens) {
    const parts = tokenMap(`${kind}-${className}`, mapName, map, scale, tokens);
    return element("div", { class: className }, element("b", {}, title), ...parts);
  }

  const panels = [
    panel("text", "The text", `the text's ${kind}`, textMap, sharedScale, model.tokens),
    panel("donor", "The donor", `the donor's ${kind}`, donorMap, sharedScale, model.donor.tokens),
    panel("difference", "The text minus the donor", "the difference", difference, differenceScale, pairedTokens),
  ];
  return [element("div", { class: "line" }, ...panels)];
}
