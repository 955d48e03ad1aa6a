// Two live runs. The address holds their settings, and the server trains them.
const { guide, stops, map, steps, chart, placements, longestText } = JSON.parse(document.getElementById("given").textContent);
const NAMES = ["left", "right"], FAILED = ["collapsed", "diverged"];
const REDRAW = 200; // milliseconds; drawing more often would take a core from the training
const CHOOSING = 1500; // milliseconds
const SMOOTHING = 0.3, SETTLED_STEP = 96;
const $ = (selector) => document.querySelector(selector);
const forms = [...document.querySelectorAll(".side")], outcomes = [...document.querySelectorAll(".outcome")];
const isOff = (button) => button.ariaDisabled === "true"; // a disabled one would drop the keyboard's focus

let lesson, sides, seed, isPaused, view, baseline, isStale;
let text = "", lastRun = 0;
const pasted = []; // that the server has yet to answer
const runs = [];
const socket = new WebSocket(`ws://${location.host}/runs`);
const send = (order) => socket.readyState === WebSocket.OPEN && socket.send(JSON.stringify(order));
const setting = () => `${seed} ${text.length} ${[...text].reduce((hash, c) => (31 * hash + c.codePointAt(0)) | 0, 0)}`;
let currentSetting;

function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const value = (name, usual) => {
    const word = given.get(name);
    return word === null ? usual : word.trim() && Number.isFinite(+word) ? +word : word;
  };
  lesson = guide[value("guide", 1) - 1] ?? guide[0];
  sides = lesson.sides.map((side, n) =>
    Object.fromEntries(Object.entries(side).map(([name, usual]) => [name, value(`${NAMES[n]}.${name}`, usual)])),
  );
  [seed, isPaused] = [value("seed", 0), Boolean(lesson.paused)];
}

function showSettings() {
  const pairs = sides.flatMap((side, n) => Object.entries(side).map(([name, value]) => [`${NAMES[n]}.${name}`, value]));
  const number = guide.indexOf(lesson);
  history.replaceState(null, "", `#${new URLSearchParams([["guide", number + 1], ...pairs, ["seed", seed]])}`);
  forms.forEach((form, n) => {
    form.elements.placement.value = sides[n].placement;
    for (const [name, levels] of Object.entries(stops)) {
      const input = form.elements[name], value = sides[n][name];
      input.value = levels.findIndex((level, k) => level === value || level > value || k === levels.length - 1);
      const shown = name === "rate" && value.toExponential ? rateText(value) : value === 0 ? "none" : value;
      input.previousElementSibling.textContent = input.ariaValueText = shown;
    }
  });
  $("#seed").value = seed;
  $("#pause").textContent = isPaused ? "Go on" : "Pause";
  showMap();
}

function showLesson() {
  const number = guide.indexOf(lesson);
  document.querySelectorAll("nav button").forEach((button, n) => (button.ariaCurrent = n === number ? "step" : "false"));
  $("#lesson").replaceChildren(make("h2", {}, `${number + 1}. ${lesson.title}`), ...lesson.text.map((part) => make("p", {}, part)));
  $("#next").textContent = number + 1 < guide.length ? `Next: ${guide[number + 1].title}` : "Back to the beginning";
}

function showMap() {
  const named = ({ placement, warmup }) => `${placements[placement] ?? placement}, ${warmup ? `warmup ${warmup}` : "no warmup"}`;
  const usable = sides.every(({ depth, rate }) => [depth, rate].every(Number.isFinite)) ? sides : lesson.sides;
  drawMap($("#map"), map, usable, currentSetting, `Left: ${named(usable[0])}. Right: ${named(usable[1])}.`, (square) => {
    sides = sides.map((side) => ({ ...side, ...square }));
    restart(false);
  });
}

function start(n) {
  runs[n] = { number: ++lastRun, points: [], undone: [], attempt: 0, step: 0, isUntouched: true, dragsUnderWay: 0 };
  send({ do: "start", side: n, run: lastRun, recipe: sides[n], seed, paused: isPaused });
  outcomes[n].querySelectorAll(".remark, .sample, .written").forEach((part) => part.replaceChildren());
  showVerdict(n, "starting", "");
  isStale = true;
}

function restart(pauses = isPaused) {
  [isPaused, currentSetting] = [pauses, setting()];
  if (socket.readyState === WebSocket.OPEN) $("#trouble").hidden = true;
  showSettings();
  start(0), start(1);
}

function showVerdict(n, status, sentence) {
  const box = outcomes[n].querySelector(".verdict");
  runs[n].status = status;
  box.className = `verdict ${status}`;
  box.querySelector("strong").textContent = status;
  box.querySelector("p").textContent = sentence;
  box.querySelector(".rescue").ariaDisabled = String(!FAILED.includes(status));
  showStep(n);
  const said = runs.map((run) => (run.status === "learning" ? "learns" : FAILED.includes(run.status) && `has ${run.status}`));
  const pair = !said[0] || !said[1] ? "" : said[0] === said[1] ? `Each ${said[0]}.` : `The left ${said[0]}, and the right ${said[1]}.`;
  if ($("#pair").textContent !== pair) $("#pair").textContent = pair;
}

function showStep(n) {
  const { step, rate } = runs[n], now = rate ? `, rate ${rateText(+rate.toPrecision(2))}` : "";
  outcomes[n].querySelector(".verdict small").textContent = `step ${step} of ${steps}${now}`;
}

function trouble(sentence) {
  Object.assign($("#trouble"), { textContent: sentence, hidden: false });
}

const aboutRun = {
  began(run, news) {
    [run.normed, baseline, isStale] = [news.normed, news.baseline, true];
  },
  point(run, { side, step, loss, rate }) {
    Object.assign(run, { step, rate });
    const before = run.points.at(-1)?.loss ?? loss;
    if (loss !== null) {
      const smoothed = step <= 8 ? loss : before + SMOOTHING * (loss - before);
      run.points.push({ series: NAMES[side], step, loss: +smoothed.toPrecision(4), rate: +rate.toPrecision(2) });
    }
    showStep(side);
    isStale = true;
  },
  reading(run, { side, step, status, text, over, signal, gradient }) {
    Object.assign(run, { step, isOver: over });
    showVerdict(side, status, text);
    const blocks = signal.map((_, n) => signal.length - n);
    const rows = roadRows(blocks, signal.toReversed(), gradient.toReversed(), run.normed);
    outcomes[side].querySelector(".road").replaceChildren(...rows);
    const isSettled = over || (step >= SETTLED_STEP && status !== "plateau");
    if (run.isUntouched && isSettled && noteOutcome(sides[side], currentSetting, status, over)) showMap();
  },
  sample(run, { side, step, prompt, sample }) {
    outcomes[side].querySelector(".written").textContent = `What it writes, at step ${step}`;
    outcomes[side].querySelector(".sample").replaceChildren(make("mark", {}, prompt), sample);
  },
  rescued(run, { side, step, recipe, text }) {
    const undone = run.points.filter((point) => point.step >= step), attempt = ++run.attempt;
    run.undone.push(...undone.map((point) => ({ ...point, series: `${NAMES[side]}, undone`, attempt })));
    Object.assign(run, { points: run.points.filter((point) => point.step <= step), isUntouched: step === 0 });
    outcomes[side].querySelector(".remark").textContent = text;
    [sides[side], isStale] = [recipe, true];
    showSettings();
  },
  dragged(run, { side, rate }) {
    run.isUntouched = false;
    outcomes[side].querySelector(".remark").textContent = `You changed the rate at step ${run.step}.`;
    if (--run.dragsUnderWay) return;
    sides[side] = { ...sides[side], rate }; // a rescue may have come between
    showSettings();
  },
  // The settings were refused, or the run crashed. The side's last run must not seem to be this one.
  stopped(run, { side, text }) {
    run.isOver = true;
    send({ do: "stop", side });
    outcomes[side].querySelector(".road").replaceChildren();
    showVerdict(side, "stopped", text);
  },
};

const aboutPage = {
  text(news) {
    text = pasted.shift() ?? "";
    try {
      sessionStorage.text = text;
    } catch {} // too long to outlast a reload
    $("#text-news").textContent = news.text;
    restart();
  },
  kept({ text, command, link, busy }) {
    $("#keep").ariaDisabled = String(Boolean(busy));
    const report = link ? [make("a", { href: link, target: "_blank" }, "Open its report")] : [];
    $("#kept").replaceChildren(text, ...(command ? [make("pre", {}, command)] : []), ...report);
  },
  refused(news) {
    if (news.do === "keep") aboutPage.kept(news);
    else if (news.do === "text") $("#text-news").textContent = news.text;
    else trouble(news.text);
    if (news.do === "text") pasted.shift();
    if (news.do === "text" && !runs.length) restart();
  },
  cutOff({ text }) {
    socket.onclose = null;
    socket.close();
    document.body.classList.add("is-cut-off");
    trouble(text);
  },
};

socket.onmessage = ({ data }) => {
  const news = JSON.parse(data), run = runs[news.side];
  if (!news.run) aboutPage[news.kind](news);
  else if (news.run === run?.number) aboutRun[news.kind](run, news);
};
socket.onopen = () => paste(($("textarea").value = sessionStorage.text ?? "") || null);
socket.onclose = () =>
  aboutPage.cutOff({ text: "This page has lost its server, so the runs have stopped. Start normlab play again, and reload." });
addEventListener("pagehide", () => socket.close()); // a browser may keep a page that it has left
addEventListener("pageshow", (event) => event.persisted && location.reload());

// Null stands for the built-in text.
function paste(given) {
  if ([...(given ?? "")].length > longestText) {
    $("#text-news").textContent = `That text has over ${longestText.toLocaleString("en")} characters. Paste less.`;
    return;
  }
  $("#text-news").textContent = "Reading…";
  pasted.push(given);
  send({ do: "text", text: given });
}

function press(action, paused) {
  isPaused = paused;
  $("#pause").textContent = isPaused ? "Go on" : "Pause";
  for (const side of [0, 1]) send({ do: action, side });
}

function open(chosen) {
  [lesson, sides] = [chosen, structuredClone(chosen.sides)];
  showLesson();
  restart(Boolean(lesson.paused));
}

forms.forEach((form, n) => {
  form.oninput = ({ target: { name, value } }) => {
    sides[n] = { ...sides[n], [name]: stops[name] ? stops[name][value] : value };
    showSettings();
    // A slider that has just started a run is still choosing its rate.
    if (name !== "rate" || !runs[n]?.step || runs[n].isOver || performance.now() < runs[n].isChosenBy) {
      start(n);
      runs[n].isChosenBy = performance.now() + CHOOSING;
      return;
    }
    Object.assign(runs[n], { isUntouched: false, dragsUnderWay: runs[n].dragsUnderWay + 1 });
    send({ do: "rate", side: n, rate: sides[n].rate });
  };
  outcomes[n].querySelector(".rescue").onclick = ({ target }) => {
    if (isOff(target)) return;
    target.ariaDisabled = "true";
    send({ do: "rescue", side: n });
  };
});
document.querySelectorAll("nav button").forEach((button, n) => (button.onclick = () => open(guide[n])));
$("#next").onclick = () => open(guide[(guide.indexOf(lesson) + 1) % guide.length]);
$("#pause").onclick = () => press(isPaused ? "go" : "pause", !isPaused);
$("#step").onclick = () => press("step", true);
$("#restart").onclick = () => restart();
$("#seed").onchange = ({ target }) => ((seed = +target.value), restart());
$("#read").onclick = () => paste($("textarea").value);
$("#forget").onclick = () => paste(null);
$("#keep").onclick = ({ target }) => isOff(target) || send({ do: "keep", recipes: sides, seed });
addEventListener("hashchange", () => (readAddress(), showLesson(), restart()));

readAddress();
currentSetting = setting();
showLesson();
showSettings();

await import("/vega.js");
view = await drawChart($("#loss .chart"), chart);
setInterval(() => {
  if (!isStale || baseline === undefined) return;
  isStale = false;
  const isDrawn = (point, n, all) => point.step <= 16 || point.step % 4 === 0 || n === all.length - 1;
  const curves = runs.flatMap((run) => [...run.undone.filter(isDrawn), ...run.points.filter(isDrawn)]);
  const start = Math.max(baseline, ...runs.map((run) => run.points[0]?.loss ?? 0));
  const low = Math.min(baseline - 2, ...curves.map((point) => point.loss - 0.1));
  view.signal("low", Math.max(0, low)).signal("high", start + 0.7);
  view.data("baseline", [{ name: "not reading", loss: +baseline.toPrecision(4) }]);
  view.data("curves", curves.map((point) => ({ ...point }))).resize().runAsync();
}, REDRAW);
document.body.dataset.drawn = "true";
