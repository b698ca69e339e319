"use strict";
// What every page's charts share: the theme, units, and redrawing when the window changes.

const byId = (id) => document.getElementById(id);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
const indices = (count) => Array.from({ length: count }, (_, index) => index);
const highest = (values) => values.reduce((top, v) => (v !== null && v > top ? v : top), -Infinity);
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

const drawings = new Map();

// `figure(width)` gives { traces, layout }; it is asked again whenever the theme or width changes.
async function draw(id, figure, onClick) {
  const node = byId(id);
  if (!node) return;
  drawings.set(id, () => draw(id, figure, onClick));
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
  await Plotly.react(node, traces, { ...theme, ...layout }, { displayModeBar: false });
  node.removeAllListeners("plotly_click");
  if (onClick) node.on("plotly_click", (event) => onClick(event.points[0]));
}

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
