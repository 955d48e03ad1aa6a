// One model's blocks on their main road, with the signal and the gradient at each.
const DECADES = 12; // that a bar spans

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function written(value, isShare) {
  if (value === null) return "n/a";
  if (value < (isShare ? 1e-4 : 1e-3) || value >= 1e4) return value ? value.toExponential(0) : "0";
  return isShare ? `${+(100 * value).toPrecision(2)}%` : `${+value.toPrecision(2)}`;
}

function measure(name, value) {
  const top = name === "signal" ? 0 : 1; // the power of ten that fills a bar
  const share = value ? Math.min(1, Math.max(0, 1 + (Math.log10(value) - top) / DECADES)) : 0;
  const bar = make("i", {});
  bar.style.width = `${100 * share}%`;
  const text = make("b", {}, written(value, name === "signal"));
  const cell = make("span", { className: name, title: `${name} ${value}` }, bar, text);
  cell.dataset.value = value;
  return cell;
}

// `blocks` are their numbers, from the last down to the first. Those in `normed` get a band.
function roadRows(blocks, signal, gradient, normed) {
  const row = (className, ...cells) =>
    make("div", { className }, ...cells.map((cell) => (cell.nodeType ? cell : make("span", {}, cell))));
  const classOf = (block) => (normed.includes(block) ? "block normed" : "block");
  const rows = blocks.map((block, n) =>
    row(classOf(block), measure("signal", signal[n]), make("em", {}, block), measure("gradient", gradient[n])),
  );
  return [row("ends", "input left ↑", "", "↓ gradient"), ...rows, row("ends", "", "input", "")];
}
