"use strict";
// What every page's charts share: the theme, units, clicks and taps, and redrawing.

const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const indices = (count) => Array.from({ length: count }, (_, index) => index);
const highest = (values) => values.reduce((top, v) => (v !== null && v > top ? v : top), -Infinity);
const span = (first, last) => (first === last ? `${first}` : `${first}–${last}`);
const isNarrow = () => innerWidth < 760;

// Text only ever enters the page this way, never as markup.
function element(tag, text = "", properties = {}) {
  return Object.assign(document.createElement(tag), { textContent: text }, properties);
}

// Plotly reads a few tags in its labels.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function timeUnit(ms) {
  const size = Math.abs(ms);
  if (size >= 2000) return { name: "s", perMs: 1e-3 };
  return size >= 1 || size === 0 ? { name: "ms", perMs: 1 } : { name: "µs", perMs: 1e3 };
}

const inUnit = (unit, values) => values.map((ms) => (ms === null ? null : ms * unit.perMs));

function duration(ms) {
  if (ms === null) return "unknown";
  const unit = timeUnit(ms);
  return `${(ms * unit.perMs).toLocaleString("en", { maximumSignificantDigits: 3 })} ${unit.name}`;
}

function axis(title, more = {}) {
  const line = colour("line");
  return { title: { text: title, standoff: 8 }, gridcolor: line, linecolor: line, zeroline: false, automargin: true, ...more };
}

// An axis whose positions 0, 1, 2... stand for `labels`, with at most about `count` of them shown.
function labelledAxis(title, labels, count, more = {}) {
  const tickvals = indices(labels.length).filter((i) => i % Math.ceil(labels.length / count) === 0);
  return axis(title, { tickvals, ticktext: tickvals.map((i) => `${labels[i]}`), showgrid: false, fixedrange: true, ...more });
}

function heatColours(title, more = {}) {
  return {
    type: "heatmap",
    colorscale: [0, 0.35, 0.75, 1].map((at, index) => [at, colour(`heat-${index}`)]),
    colorbar: { title: { text: title, side: "right" }, thickness: 10, outlinewidth: 0, xpad: 6 },
    hoverongaps: false,
    hovertemplate: "%{text}<extra></extra>",
    ...more,
  };
}

const DOUBLE_CLICK_MS = 350;
const drawings = new Map();
let lastPointer = "mouse";
let pendingClick;
addEventListener("pointerdown", (event) => {
  lastPointer = event.pointerType;
  clearTimeout(pendingClick);
}, true);

// Writes a value below its chart. `links` are pairs of a label and an address.
function showReadout(id, { text, links = [] }) {
  const anchors = links.flatMap(([label, href]) => [" · ", element("a", label, { href })]);
  byId(`${id}-readout`).replaceChildren(text, ...anchors);
}

// A tap only shows the value. A click also follows the first link, unless it turns out to be double.
function picked(id, choice, clicks) {
  showReadout(id, choice);
  clearTimeout(pendingClick);
  if (lastPointer !== "mouse" || clicks > 1 || !choice.links?.length) return;
  pendingClick = setTimeout(() => location.assign(choice.links[0][1]), DOUBLE_CLICK_MS + 50);
}

// Plotly would put ticks between whole steps, which then all get the same label.
function keepTicksWhole(node) {
  const { tickformat, range, dtick } = node.layout.xaxis;
  if (tickformat !== "d") return;
  const wanted = Math.abs(range[1] - range[0]) < 25 ? Math.ceil(Math.abs(range[1] - range[0]) / (isNarrow() ? 4 : 12)) : null;
  if (wanted !== (dtick ?? null)) return Plotly.relayout(node, { "xaxis.dtick": wanted, "xaxis.tickmode": wanted ? "linear" : "auto" });
}

// `figure(width)` gives { traces, layout }; it is asked again whenever the theme or width changes.
// `on.pick(point)` gives a readout. `on.zoom(x, y)` takes over zooming, and gets no ranges to undo it.
async function draw(id, figure, on = {}) {
  const node = byId(id);
  if (!node) return;
  drawings.set(id, () => draw(id, figure, on));
  if (!node.clientWidth) return;
  const { traces, layout } = figure(node.clientWidth);
  const theme = {
    width: node.clientWidth,
    margin: { l: 4, r: 10, t: 8, b: 4 },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: colour("ink"), size: 12, family: getComputedStyle(node).fontFamily },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("grey"), font: { color: colour("ink") } },
    hovermode: "closest",
    // On a touch screen a drag must scroll the page.
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",
  };
  const config = { displayModeBar: false, showTips: false, doubleClick: false, doubleClickDelay: DOUBLE_CLICK_MS };
  await Plotly.react(node, traces, { ...theme, ...layout }, config);
  for (const name of ["plotly_click", "plotly_relayout"]) node.removeAllListeners(name);
  if (on.pick) node.on("plotly_click", ({ points, event }) => picked(id, on.pick(points[0]), event?.detail));
  node.on("plotly_relayout", (change) => {
    const [x, y] = ["xaxis", "yaxis"].map((name) => (`${name}.range[0]` in change ? node.layout[name].range : null));
    if (!x && !y) return;
    node.dataset.zoomed = "true";
    return on.zoom ? on.zoom(x, y) : keepTicksWhole(node);
  });
  node.undoZoom = () => (on.zoom ? on.zoom() : draw(id, figure, on));
  delete node.dataset.zoomed;
  await keepTicksWhole(node);
}

// Plotly covers the page while a button is down, so the browser sends no dblclick to the chart.
addEventListener("mousedown", (event) => {
  const node = event.detail === 2 && event.target.closest?.(".chart");
  if (node?.undoZoom) addEventListener("mouseup", () => setTimeout(node.undoZoom), { once: true, capture: true });
}, true);

let drawnWidth = innerWidth;
const redraw = () => drawings.forEach((again) => again());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", redraw);
addEventListener("resize", () =>
  requestAnimationFrame(() => {
    if (innerWidth === drawnWidth) return;
    drawnWidth = innerWidth;
    redraw();
  }),
);
