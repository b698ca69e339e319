// The figures of a job.

function stepAxis(steps, recorded) {
  // A few short windows far apart would shrink to dots, so their steps are spaced evenly.
  if (steps.at(-1) - steps[0] > 2 * recorded) return axis("step (recorded ones only)", { type: "category", nticks: isNarrow() ? 4 : 12 });
  return axis("step", { tickformat: "d" });
}

// On a linear axis, one long stall would flatten every other step.
function stepTimeAxis(points, unit) {
  const [top, level] = [highest(points.step_ms), highest(points.p50_ms)];
  if (level > 0 && top > 5 * level) return axis(`step time (${unit.name}, log scale)`, { type: "log", dtick: top > 100 * level ? 1 : "D2", tickformat: "~r" });
  return axis(`step time (${unit.name})`, { range: [0, top * unit.perMs * 1.1] });
}

function stepTimeFigure({ overview: { points, steps, change_steps: changes }, has_percentiles, ideal_step_s: ideal }) {
  const xaxis = stepAxis(points.step, steps);
  const place = (step) => (xaxis.type === "category" ? points.step.filter((earlier) => earlier < step).length : step);
  const unit = timeUnit(highest(points.step_ms));
  const series = (name, values, style) => ({
    name,
    x: points.step,
    y: inUnit(unit, values),
    hovertemplate: `step %{x}<br>${name} %{y:.4~r} ${unit.name}<extra></extra>`,
    ...style,
  });
  const line = (name, values, hue, dash) =>
    series(name, values, { mode: "lines", line: { color: colour(hue), dash, width: 2 }, hoverinfo: "skip", hovertemplate: null });
  const dots = { mode: "markers", marker: { color: colour("faint"), size: points.step.length > 200 ? 4 : 7 } };
  const rule = { type: "line", yref: "paper", y0: 0, y1: 1, line: { color: colour("ink"), width: 1, dash: "dot" } };
  const traces = [series("step time", points.step_ms, dots)];
  if (has_percentiles) {
    traces.push(line("p50", points.p50_ms, "blue", "solid"), line("p95", points.p95_ms, "orange", "dash"), line("p99", points.p99_ms, "purple", "dot"));
  }
  if (ideal && points.step.length > 1) traces.push(line("ideal", points.step.map(() => ideal * 1000), "green", "longdash"));
  return {
    traces,
    layout: {
      height: 250,
      hoverdistance: 60,
      xaxis,
      yaxis: stepTimeAxis(points, unit),
      shapes: changes.slice(0, 60).map((step) => ({ ...rule, x0: place(step), x1: place(step) })),
    },
  };
}

function historyFigure({ columns, steps }, history) {
  const unit = timeUnit(highest(history.map(Math.abs)));
  const line = { x: columns.first_step, y: inUnit(unit, history), mode: "lines+markers", line: { color: colour("red") } };
  return {
    traces: [{ ...line, marker: { size: 4 }, hovertemplate: `step %{x}<br>%{y:.3~r} ${unit.name}<extra></extra>` }],
    layout: {
      height: 170,
      xaxis: stepAxis(columns.first_step, steps),
      yaxis: axis(`late by (${unit.name})`, { rangemode: "tozero", zeroline: true, zerolinecolor: colour("grey") }),
    },
  };
}

function whatIfFigure({ stages, replicas, slowdown, rank }, width) {
  const grid = pooled(slowdown, 48, Math.floor((width - 130) / 4));
  const labelled = grid.columns.length * 44 < width - 130 && grid.rows.length <= 12;
  const cells = heatColours("slowdown (×)", {
    z: grid.each((r, c) => slowdown[r][c]),
    zmin: 1,
    zmax: Math.max(highest(slowdown.map(highest)), 1.15),
    text: grid.each((r, c) => `rank ${rank[r][c]}: ${slowdown[r][c]?.toFixed(2)}×`),
    texttemplate: labelled ? "%{z:.2f}" : "",
    customdata: grid.each((r, c) => [rank[r][c]]),
    xgap: grid.columns.length <= 40 ? 1 : 0,
    ygap: 1,
  });
  return {
    traces: [cells],
    layout: {
      height: Math.min(Math.max(110 + grid.rows.length * 28, 170), 340),
      xaxis: labelledAxis("data-parallel replica", grid.columns.map(([c]) => replicas[c]), width / 60),
      yaxis: labelledAxis("stage", grid.rows.map(([r]) => stages[r]), 12, { autorange: "reversed" }),
    },
  };
}

function telemetryFigure(metric) {
  const x = metric.time_ms.map((ms) => new Date(ms).toISOString());
  const line = (name, y, style) => ({ name, x, y, mode: x.length > 1 ? "lines" : "markers", connectgaps: true, ...style });
  const edge = { line: { width: 0, color: colour("grey") }, hoverinfo: "skip" };
  return {
    traces: [
      line("", metric.peer_low, { ...edge, showlegend: false }),
      line("peers' range", metric.peer_high, { ...edge, fill: "tonexty", fillcolor: colour("pale") }),
      line("peers' median", metric.peer_median, { line: { color: colour("blue"), dash: "dash" } }),
      line("culprit", metric.culprit, { line: { color: colour("red"), width: 2.5 } }),
    ],
    layout: { height: 220, xaxis: axis("time (UTC)", { type: "date" }), yaxis: axis(plain(metric.unit)) },
  };
}

// `links.step(step, rank)` and `links.rank(rank)` give addresses, in one file or on a server.
function drawStepTime(charts, links) {
  const { points } = charts.overview;
  const pick = ({ pointIndex: at }) => ({
    text: `Step ${points.step[at]} took ${duration(points.step_ms[at])}`,
    links: [[`open step ${points.step[at]}`, links.step(points.step[at])]],
  });
  return draw("step-time", () => stepTimeFigure(charts), { pick });
}

function drawHistory(overview, rank, links) {
  const { columns, history_ms: { [rank]: history } } = overview;
  const pick = ({ pointIndex: at }) => ({
    text: `Step ${span(columns.first_step[at], columns.last_step[at])}: late by ${duration(history[at])}`,
    links: [[`open step ${columns.first_step[at]}`, links.step(columns.first_step[at], rank)]],
  });
  return draw("rank-history", () => historyFigure(overview, history), { pick });
}

async function drawCosts({ whatif, telemetry }, links) {
  const pick = ({ text, customdata: [rank] }) => ({ text, links: [[`open rank ${rank}`, links.rank(rank)]] });
  await draw("whatif", (width) => whatIfFigure(whatif, width), { pick });
  await Promise.all(telemetry.map((metric, index) => draw(`telemetry-${index}`, () => telemetryFigure(metric))));
}
