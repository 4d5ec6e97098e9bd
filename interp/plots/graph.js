// The graph itself: laying out the nodes that the slider keeps, drawing their edges, and choosing among them.

const NODES_AT_FIRST = 40;
const DRAWN_EDGES = 120;
const NODES_IN_A_LINE = 4; // of one cell
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const grid = document.getElementById("grid");
const scroller = document.getElementById("scroller");
const slider = document.getElementById("count");
const detail = document.getElementById("detail");
const drawing = document.createElementNS("http://www.w3.org/2000/svg", "svg");
drawing.id = "edges";
drawing.ariaHidden = "true";

const effectOf = node => node.effect ?? node.predicted ?? 0;
const largestOf = some => some.reduce((largest, node) => Math.max(largest, Math.abs(effectOf(node))), 0) || 1;
const largestEffect = largestOf(nodes);
const buttons = new Map(); // of the nodes that are drawn
let chosen = logits[0];

function buttonOf(node) {
  const isEnd = node.layer === null;
  const mark = node.misleads && !isEnd ? "!" : "";
  const text = node.kind === "logit" ? `${node.token} ${percent(node.probability)}` : node.token;
  const label = describe(node) + (node.misleads ? ", where the graph misleads" : "");
  const className = `node ${node.kind}${node.misleads ? " misleads" : ""}`;
  const button = make("button", { className, title: label, ariaLabel: label }, isEnd ? text : mark);
  button.dataset.node = node.name;
  button.onclick = () => choose(node);
  const effect = effectOf(node);
  tint(button, effect < 0 ? BLUE : VERMILION, Math.sqrt(Math.abs(effect) / largestEffect));
  buttons.set(node, button);
  return button;
}

function placed(element, row, column) {
  element.style.gridRow = row;
  if (column) element.style.gridColumn = column;
  return element;
}

function levelLabel(text, row) {
  return placed(make("div", { className: "level note" }, text), row);
}

// Divide nodes into the rows of the grid, from the top. A layer's symbols come below its MLP.
function levelsOf(some) {
  const heightOf = node => (node.kind === "symbol" ? node.layer : node.layer + 0.5);
  const levels = [...Map.groupBy(some, heightOf)].sort(([a], [b]) => b - a);
  return levels.map(([, members]) => members);
}

function levelRow(members, row) {
  const { kind, layer } = members[0];
  const parts = [placed(make("div", { className: "band" }), row)];
  parts.push(levelLabel(kind === "symbol" ? `symbols ${layer}` : `layer ${layer}`, row));
  for (const [position, inCell] of Map.groupBy(members, node => node.position)) {
    const cell = make("div", { className: "cell inner" }, ...inCell.map(buttonOf));
    const inALine = Math.min(inCell.length, Math.max(NODES_IN_A_LINE, Math.ceil(Math.sqrt(inCell.length))));
    cell.style.width = `${28 * inALine}px`;
    parts.push(placed(cell, row, position + 2));
  }
  return parts;
}

function layOut() {
  const kept = innerNodes.slice(0, slider.valueAsNumber);
  const total = some => some.reduce((sum, node) => sum + node.influence, 0);
  const share = total(kept) / (total(innerNodes) || 1);
  const text = `${kept.length} of ${innerNodes.length}, with ${percent(share)} of their influence`;
  document.getElementById("count-text").value = text;
  if (chosen.layer !== null && !kept.includes(chosen)) kept.push(chosen);

  buttons.clear();
  const levels = levelsOf(kept);
  const lastRow = levels.length + 2;
  const outputs = make("div", { className: "cell logits" }, ...[...logits].reverse().map(buttonOf));
  const inputs = tokens.map(token => {
    const position = make("span", { className: "note" }, token.position);
    return placed(make("div", { className: "cell tokens" }, buttonOf(token), position), lastRow, token.position + 2);
  });
  grid.style.gridTemplateColumns = `max-content repeat(${tokens.length}, auto)`;
  grid.style.setProperty("--room", `${Math.max(6, Math.min(26, 130 / (levels.length + 1)))}px`);
  grid.replaceChildren(
    drawing,
    levelLabel("answer", 1),
    placed(outputs, 1, "2 / -1"),
    ...levels.flatMap((members, index) => levelRow(members, index + 2)),
    placed(make("div", { className: "level tokens note" }, "tokens"), lastRow),
    ...inputs,
  );
  showChoice();
}

function centreOf(node) {
  const box = buttons.get(node).getBoundingClientRect();
  const origin = grid.getBoundingClientRect();
  return [box.left + box.width / 2 - origin.left, box.top + box.height / 2 - origin.top];
}

// Draw the leading edges among the nodes that are drawn, and over those the chosen node's own.
function drawEdges() {
  const tokensCoverNodes = scroller.scrollTop + scroller.clientHeight < scroller.scrollHeight - 2;
  grid.classList.toggle("covering", tokensCoverNodes);
  const centres = new Map([...buttons.keys()].map(node => [node, centreOf(node)]));
  const possible = edges.filter(edge => centres.has(edge.sender) && centres.has(edge.receiver));
  const isJoined = edge => edge.sender === chosen || edge.receiver === chosen;
  const others = possible.filter(edge => !isJoined(edge)).slice(0, DRAWN_EDGES);
  const paths = [];
  for (const group of [others, possible.filter(isJoined)]) {
    const heaviest = Math.max(...group.map(edge => Math.abs(edge.weight)));
    for (const edge of group) {
      const [x0, y0] = centres.get(edge.sender);
      const [x1, y1] = centres.get(edge.receiver);
      const path = document.createElementNS(drawing.namespaceURI, "path");
      path.setAttribute("d", `M${x0},${y0} Q${x0 + 0.3 * (x1 - x0)},${y0 + 0.7 * (y1 - y0)} ${x1},${y1}`);
      path.setAttribute("stroke-width", 0.3 + (2.7 * Math.abs(edge.weight)) / heaviest);
      path.classList.toggle("lowers", edge.weight < 0);
      path.classList.toggle("joined", isJoined(edge));
      paths.push(path);
    }
  }
  drawing.replaceChildren(...paths);
}

function showChoice() {
  for (const [node, button] of buttons) {
    button.ariaPressed = String(node === chosen);
    button.tabIndex = node === chosen ? 0 : -1; // Tab stops once in the graph, and the arrows move within it
  }
  drawEdges();
}

function choose(node) {
  chosen = node;
  if (buttons.has(node)) showChoice();
  else layOut();
  detail.replaceChildren(...detailOf(node, follow));
  detail.scrollTop = 0;
}

// Choose a node from a list. The list may be replaced, so the focus goes to the new node's heading.
function follow(node) {
  choose(node);
  const [x, y] = centreOf(node);
  scroller.scrollTo(x - scroller.clientWidth / 2, y - scroller.clientHeight / 2);
  detail.querySelector("h2").focus();
}

// Find the nearest node in a direction. Left and right stay in one line, so that they reach every node of it.
function neighbour([right, down]) {
  const [x, y] = centreOf(chosen);
  let nearest = null;
  let shortest = Infinity;
  for (const node of buttons.keys()) {
    const [nodeX, nodeY] = centreOf(node);
    const ahead = (nodeX - x) * right + (nodeY - y) * down;
    const aside = Math.abs((nodeX - x) * down + (nodeY - y) * right);
    const distance = right ? ahead + 1000 * Math.round(aside / 4) : 1000 * Math.round(ahead / 4) + aside;
    if (ahead > 4 && distance < shortest) [nearest, shortest] = [node, distance];
  }
  return nearest;
}

grid.addEventListener("keydown", event => {
  if (!(event.key in ARROWS) || event.altKey || event.metaKey) return;
  event.preventDefault();
  const next = neighbour(ARROWS[event.key]);
  if (!next) return;
  choose(next);
  buttons.get(next).focus();
});

slider.max = innerNodes.length;
slider.value = Math.min(NODES_AT_FIRST, innerNodes.length);
slider.addEventListener("input", layOut);
document.getElementById("comparisons").append(...comparisonList(follow));
layOut();
choose(chosen);
scroller.scrollLeft = scroller.scrollWidth; // the answer is at the last token
scroller.addEventListener("scroll", drawEdges); // the tokens stay in view, and their edges follow them
new ResizeObserver(drawEdges).observe(grid);
