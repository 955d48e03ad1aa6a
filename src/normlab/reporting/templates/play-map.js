// The map of rates against depths. It holds what came of each untouched run in this tab.
const tried = JSON.parse(sessionStorage.tried ?? "{}");
const MARKS = { learning: "✓", collapsed: "✗", diverged: "✗", plateau: "–" };
const rateText = (rate) => (rate < 0.01 ? rate.toExponential() : String(rate));
const keyOf = ({ placement, warmup, depth, rate }, setting) => [setting, placement, warmup, depth, rate].join(" ");

// What a run showed on its way never replaces how an earlier one ended.
function noteOutcome(recipe, setting, status, isFinal) {
  const known = tried[keyOf(recipe, setting)];
  if (!isFinal && (known?.isFinal || known?.status === status)) return false;
  tried[keyOf(recipe, setting)] = { ...recipe, status, isFinal };
  sessionStorage.tried = JSON.stringify(tried);
  return true;
}

// `setting` names the text and the seed. `choose` is given a square's depth and rate.
function drawMap(table, usual, sides, setting, caption, choose) {
  const isShown = (run) => sides.some((side) => tried[keyOf({ ...side, depth: run.depth, rate: run.rate }, setting)]);
  const runs = [...sides, ...Object.values(tried).filter(isShown)];
  const levels = (name) => [...new Set([...usual[name], ...runs.map((run) => run[name])])].sort((a, b) => a - b);
  const depths = levels("depth");

  function square(depth, rate) {
    const statuses = sides.map((side) => tried[keyOf({ ...side, depth, rate }, setting)]?.status);
    const marks = statuses.map((status) => MARKS[status] ?? "·");
    const said = statuses.map((status, n) => `${n ? "right" : "left"} ${status ?? "not tried"}`);
    const button = make("button", { type: "button", id: `square-${depth}-${rate}` }, marks.join(" "));
    button.className = marks.includes("✓") && marks.includes("✗") ? "window" : "";
    button.ariaLabel = `${depth} blocks at ${rateText(rate)}: ${said.join(", ")}`;
    button.ariaCurrent = String(sides.some((side) => side.depth === depth && side.rate === rate));
    button.onclick = () => choose({ depth, rate });
    return make("td", {}, button);
  }

  const header = (text, scope) => make("th", { scope }, text);
  const rows = levels("rate").reverse().map((rate) =>
    make("tr", {}, header(rateText(rate), "row"), ...depths.map((depth) => square(depth, rate))),
  );
  const focused = table.contains(document.activeElement) && document.activeElement.id;
  table.replaceChildren(
    make("caption", {}, "The map: rate against blocks", make("small", {}, caption)),
    make("tr", {}, make("td", {}), ...depths.map((depth) => header(depth, "col"))),
    ...rows,
  );
  if (focused) document.getElementById(focused)?.focus();
}

