const PHONE_WIDTH = 1000;
let isPrinting = false;

// A figure is drawn once it is unfolded, in the form that fits the screen.
function drawFigures() {
  const form = innerWidth < PHONE_WIDTH && !isPrinting ? "narrow" : "wide";
  for (const figure of document.querySelectorAll("figure")) {
    if (figure.closest("details:not([open])") || figure.dataset.form === form) continue;
    figure.dataset.form = form;
    const groups = JSON.parse(figure.querySelector("script").textContent)[form];
    const place = figure.querySelector(".drawings");
    figure.querySelector("select")?.remove();
    if (groups.length > 1) place.before(chooser(groups, place));
    drawGroup(groups[0], place);
  }
}

function chooser(groups, place) {
  const select = document.createElement("select");
  select.ariaLabel = "Which panels to show";
  select.append(...groups.map((group) => new Option(group.option)));
  select.addEventListener("change", () => drawGroup(groups[select.selectedIndex], place));
  return select;
}

function drawGroup(group, place) {
  for (const plot of place.children) Plotly.purge(plot);
  place.replaceChildren();
  // Plotly would take a swipe for a drag that zooms, and the page could not be scrolled.
  const hasTouch = navigator.maxTouchPoints > 0;
  const settings = { displaylogo: false, showSendToCloud: false };
  if (matchMedia("(hover: none)").matches) settings.displayModeBar = false; // it could never be put away
  for (const { data, layout } of group.drawings) {
    const plot = place.appendChild(document.createElement("div"));
    Plotly.newPlot(plot, data, hasTouch ? { ...layout, dragmode: false } : layout, settings);
  }
}

// A link to a verdict shows its claim from the heading down, with that verdict's evidence unfolded.
function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (!target) return;
  const isVerdict = target.matches(".finding");
  const fold = isVerdict ? target.querySelector("details") : target.closest("details");
  if (fold) fold.open = true;
  drawFigures(); // now, since drawing moves all that lies below
  const start = isVerdict ? target.closest("section") : target;
  scrollBy(0, start.getBoundingClientRect().top - document.querySelector("nav").offsetHeight - 8);
  if (isVerdict) target.querySelector(".verdict").scrollIntoView({ block: "nearest" });
}

// The browser's own jump would land under the menu, and would do nothing for the link that was followed last.
function followLink(event) {
  const link = event.target.closest('a[href^="#"]');
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  if (location.hash !== link.hash) history.pushState(null, "", link.hash);
  reveal(link.hash);
}

// On paper nothing can be unfolded, so all but the further figures is unfolded for it.
function unfoldForPrinting() {
  const folded = document.querySelectorAll("details:not([open], .optional)");
  const setPrinting = (printing) => {
    isPrinting = printing;
    for (const fold of folded) fold.open = printing;
    drawFigures();
  };
  setPrinting(true);
  addEventListener("afterprint", () => setPrinting(false), { once: true });
}

// On a phone a table's rows become cards, in which each value needs its column's name.
for (const table of document.querySelectorAll("table.rows")) {
  const [names, ...rows] = table.rows;
  for (const row of rows) for (const cell of row.cells) cell.dataset.name = names.cells[cell.cellIndex].textContent.trim();
}
addEventListener("resize", drawFigures);
addEventListener("toggle", drawFigures, true);
addEventListener("click", followLink);
addEventListener("hashchange", () => reveal(location.hash));
addEventListener("load", () => reveal(location.hash));
addEventListener("beforeprint", unfoldForPrinting);
drawFigures();
