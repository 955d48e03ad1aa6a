// Draws the charts, and tells the value that is nearest to the pointer or the finger.
const REACH = 40; // pixels
const tip = document.getElementById("tip");
const marksIn = (element) => [...element.querySelectorAll(".role-mark > *")];

function distance(mark, x, y) {
  const box = mark.getBoundingClientRect();
  if (mark.parentNode.classList.contains("mark-symbol")) {
    return Math.hypot(x - box.x - box.width / 2, y - box.y - box.height / 2);
  }
  const across = Math.max(box.left - x, 0, x - box.right);
  const outside = Math.hypot(across, Math.max(box.top - y, 0, y - box.bottom));
  // A tile answers for all of itself. A baseline gives way to any point that is near.
  return mark.parentNode.classList.contains("mark-rect") ? outside : outside * 4 + REACH / 2;
}

function tell({ currentTarget: chart, clientX: x, clientY: y }) {
  let nearest, least = REACH;
  for (const mark of marksIn(chart)) {
    if (!mark.__data__?.tooltip || mark.style.opacity) continue;
    const own = distance(mark, x, y);
    if (own < least) [nearest, least] = [mark, own];
  }
  tip.hidden = !nearest;
  if (!nearest) return;
  const facts = Object.entries(nearest.__data__.tooltip);
  tip.textContent = facts.map(([name, value]) => `${name}: ${value}`).join("\n");
  const left = Math.min(x + 14, document.documentElement.clientWidth - tip.offsetWidth - 4);
  tip.style.left = `${Math.max(4, left) + scrollX}px`;
  tip.style.top = `${Math.max(4, y - tip.offsetHeight - 14) + scrollY}px`;
}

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
    const options = { actions: false, tooltip: false, renderer: "svg", mode: "vega-lite" };
    await vegaEmbed(chart, charts[figure.id][index], options);
    chart.onpointermove = chart.onpointerdown = tell;
    chart.onpointerleave = (event) => (tip.hidden ||= event.pointerType === "mouse");
  }
  for (const button of figure.querySelectorAll(".legend button")) {
    button.onclick = () => pick(figure, button);
  }
}
addEventListener("pointerdown", (event) => (tip.hidden ||= !event.target.closest(".chart")));
addEventListener("beforeprint", () => {
  for (const details of document.querySelectorAll("details")) details.open = true;
});
document.body.dataset.drawn = "true";
