// Draws the charts, and lets a key pick out one line.
function pick(figure, button) {
  const isOn = button.ariaPressed !== "true";
  for (const other of figure.querySelectorAll(".legend button")) {
    other.ariaPressed = String(isOn && other === button);
  }
  for (const mark of marksIn(figure)) {
    const series = mark.__data__?.datum?.series;
    const faded = mark.parentNode.classList.contains("mark-line") ? 0.12 : 0;
    mark.style.opacity = isOn && series !== undefined && series !== button.value ? faded : "";
  }
}

const charts = JSON.parse(document.getElementById("charts").textContent);
for (const figure of document.querySelectorAll(".figure")) {
  for (const [index, chart] of figure.querySelectorAll(".chart").entries()) {
    await drawChart(chart, charts[figure.id][index]);
  }
  for (const button of figure.querySelectorAll(".legend button")) {
    button.onclick = () => pick(figure, button);
  }
}
addEventListener("beforeprint", () => {
  for (const details of document.querySelectorAll("details")) details.open = true;
});
document.body.dataset.drawn = "true";
