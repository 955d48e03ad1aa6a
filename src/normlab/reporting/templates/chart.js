// Draws one chart, which marks and tells the value that is nearest to the pointer or the finger.
const BASELINE_HANDICAP = 20; // pixels
const tip = document.getElementById("tip"), ring = document.getElementById("ring");
const marksIn = (element) => [...element.querySelectorAll(".role-mark > *")];
const isKind = (mark, kind) => mark.parentNode.classList.contains(`mark-${kind}`);
const hideTip = () => (tip.hidden = ring.hidden = true);

function distance(mark, x, y) {
  const box = mark.getBoundingClientRect();
  if (isKind(mark, "symbol")) return Math.hypot(x - box.x - box.width / 2, y - box.y - box.height / 2);
  const across = Math.max(box.left - x, 0, x - box.right);
  const outside = Math.hypot(across, Math.max(box.top - y, 0, y - box.bottom));
  // A tile answers for all of itself. A baseline gives way to any point that is near.
  return isKind(mark, "rect") ? outside : outside * 4 + BASELINE_HANDICAP;
}

function tell({ currentTarget: chart, clientX: x, clientY: y }) {
  let nearest, least = Infinity;
  for (const mark of marksIn(chart)) {
    if (!mark.__data__?.tooltip || mark.style.opacity) continue;
    const own = distance(mark, x, y);
    if (own < least) [nearest, least] = [mark, own];
  }
  tip.hidden = ring.hidden = !nearest;
  if (!nearest) return;
  const facts = Object.entries(nearest.__data__.tooltip);
  tip.textContent = facts.map(([name, value]) => `${name}: ${value}`).join("\n");
  const left = Math.min(x + 14, document.documentElement.clientWidth - tip.offsetWidth - 4);
  tip.style.translate = `${Math.max(4, left)}px ${Math.max(4, y - tip.offsetHeight - 14)}px`;
  const box = nearest.getBoundingClientRect();
  ring.className = isKind(nearest, "symbol") ? "round" : "";
  ring.style.cssText = `translate: ${box.x}px ${box.y}px; width: ${box.width}px; height: ${box.height}px`;
}

async function drawChart(chart, spec) {
  const options = { actions: false, tooltip: false, renderer: "svg", mode: "vega-lite" };
  const { view } = await vegaEmbed(chart, spec, options);
  chart.onpointermove = chart.onpointerdown = tell;
  chart.onpointerleave = (event) => event.pointerType === "mouse" && hideTip();
  return view;
}

addEventListener("pointerdown", (event) => event.target.closest(".chart") || hideTip());
addEventListener("resize", hideTip);
addEventListener("scroll", hideTip);
