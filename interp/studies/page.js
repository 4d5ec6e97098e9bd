// A figure is drawn once it is unfolded, in the form that fits the screen.
function drawFigures() {
  const form = innerWidth < 1000 ? "narrow" : "wide";
  for (const figure of document.querySelectorAll("figure")) {
    if (figure.closest("details:not([open])") || figure.dataset.form === form) continue;
    figure.dataset.form = form;
    const { data, layout } = JSON.parse(figure.lastElementChild.textContent)[form];
    Plotly.newPlot(figure.firstElementChild, data, layout, { displaylogo: false, showSendToCloud: false });
  }
}

function unfoldTarget() {
  document.getElementById(location.hash.slice(1))?.closest("details")?.setAttribute("open", "");
}

// On a phone a table's rows become cards, in which each value needs its column's name.
for (const table of document.querySelectorAll("table.rows")) {
  const [names, ...rows] = table.rows;
  for (const row of rows) for (const cell of row.cells) cell.dataset.name = names.cells[cell.cellIndex].textContent.trim();
}
addEventListener("resize", drawFigures);
addEventListener("toggle", drawFigures, true);
addEventListener("hashchange", unfoldTarget);
unfoldTarget();
drawFigures();
