// The blocks on their main roads, with a control for the step and for each varied key.
const FRAME = 550; // milliseconds
const MOST_BUTTONS = 4;
// After Back, a browser would put the old choices into the controls, and not redraw.
const UNREMEMBERED = { autocomplete: "off" };

function chooser(name, levels, chosen, choose) {
  if (levels.length > MOST_BUTTONS || name.startsWith("seed") || name.endsWith("side")) {
    const options = levels.map((level) => new Option(level, level, false, level === chosen));
    const select = make("select", { ...UNREMEMBERED, onchange: () => choose(select.value) }, ...options);
    select.ariaLabel = name;
    return select;
  }
  const group = crypto.getRandomValues(new Uint32Array(1))[0];
  const buttons = levels.map((level) => {
    const state = { ...UNREMEMBERED, type: "radio", name: group, checked: level === chosen };
    return make("label", {}, make("input", { ...state, onchange: () => choose(level) }), level);
  });
  return make("fieldset", { ariaLabel: name }, ...buttons);
}

function drawRoads(place) {
  const { keys, side, start, step, runs, sheet } = JSON.parse(place.textContent);
  const steps = [...new Set(runs.flatMap((run) => run.steps))].sort((a, b) => a - b);
  const chosen = [...start];
  const levels = side === null ? [] : keys[side].levels;
  const isStored = (level) =>
    runs.some((run) => run.levels.every((own, k) => own === (k === side ? level : start[k])));
  const others = levels.filter((level) => level !== start[side]);
  const other = others.find(isStored) ?? others[0];
  const sides = levels.filter((level) => level === other || level === start[side]);
  const columns = (sides.length ? sides : [null]).map(() => make("div", { className: "road" }));
  const slider = make("input", { ...UNREMEMBERED, type: "range", max: steps.length - 1, ariaLabel: "Training step" });
  const shownStep = make("output", {});
  const play = make("button", { type: "button" }, "Play");
  let timer, shown;

  function road({ run, moment }, now) {
    const lag = run.steps[moment] === now ? "" : `, at step ${run.steps[moment]}`;
    const title = make("h4", {}, run.label, make("small", {}, `in the end: ${run.status}${lag}`));
    return [title, ...roadRows(run.blocks, run.signal[moment], run.gradient[moment], run.normed)];
  }

  function draw() {
    const now = steps[slider.value];
    shownStep.value = slider.ariaValueText = `step ${now}`;
    shown = columns.flatMap((column, n) => {
      const wanted = side === null ? chosen : chosen.with(side, sides[n]);
      const run = runs.find((each) => each.levels.every((level, k) => level === wanted[k]));
      const own = run && { run, moment: run.steps.findLastIndex((each) => each <= now) };
      column.replaceChildren(...(own ? road(own, now) : [make("p", {}, "No such run is stored.")]));
      return own ?? [];
    });
  }

  // The figure's file, with the runs and the step that the controls have chosen.
  async function save(link, kind) {
    const floor = 10 ** -DECADES;
    const concat = Object.entries({ signal: sheet.concat[0], gradient: sheet.concat.at(-1) }).flatMap(
      ([name, panel]) =>
        shown.map(({ run, moment }) => {
          const rows = run.blocks.map((block, n) => ({ block, value: run[name][moment][n], floor }));
          const values = rows.filter((row) => row.value !== null);
          for (const row of values) row.value = Math.max(row.value, floor);
          const title = `${run.label}, ${run.levels.at(-1)}, step ${run.steps[moment]}`;
          return { ...panel, title, data: { values } };
        }),
    );
    const { view } = await vegaEmbed(make("div", {}), { ...sheet, concat }, { mode: "vega-lite" });
    make("a", { href: await view.toImageURL(kind, 1.5), download: link.href.split("/").at(-1) }).click();
    view.finalize();
  }

  for (const link of place.closest("figure").querySelectorAll(".files a")) {
    link.onclick = (event) => (event.preventDefault(), save(link, link.text.toLowerCase()));
  }

  function stop() {
    timer = clearInterval(timer);
    play.textContent = "Play";
  }

  play.onclick = () => {
    if (timer) return stop();
    if (slider.value === slider.max || !play.dataset.used) slider.value = 0;
    play.textContent = play.dataset.used = "Pause";
    timer = setInterval(() => {
      slider.stepUp();
      draw();
      if (slider.value === slider.max) stop();
    }, FRAME);
    draw();
  };
  slider.value = steps.indexOf(step);
  slider.oninput = () => (stop(), draw());

  const choosers = keys.flatMap(({ name, levels }, k) => {
    if (k !== side) {
      const choose = (level) => ((chosen[k] = level), draw());
      return levels.length > 1 ? [chooser(name, levels, chosen[k], choose)] : [];
    }
    return (levels.length > 2 ? ["left side", "right side"] : []).map((name, n) =>
      chooser(name, levels, sides[n], (level) => ((sides[n] = level), draw())),
    );
  });
  place.replaceChildren(
    make("div", { className: "controls" }, play, slider, shownStep),
    make("div", { className: "controls" }, ...choosers),
    make("div", { className: "sides" }, ...columns),
  );
  draw();
}

document.querySelectorAll(".roads").forEach(drawRoads);
