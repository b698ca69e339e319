// The figures of the job page.

const span = (first, last) => (first === last ? `${first}` : `${first}–${last}`);

// Merges cells until each is a few pixels across. A browser would drop some; this keeps the highest.
function pooled(values, maxRows, maxColumns) {
  const groups = (count, limit) => {
    const size = Math.ceil(count / Math.max(limit, 1));
    return indices(Math.ceil(count / size)).map((g) => indices(Math.min(size, count - g * size)).map((i) => g * size + i));
  };
  const rows = groups(values.length, maxRows);
  const columns = groups(values[0].length, maxColumns);
  const value = ([row, column]) => values[row][column] ?? -Infinity;
  const peak = (down, across) =>
    down.flatMap((row) => across.map((column) => [row, column])).reduce((a, b) => (value(b) > value(a) ? b : a));
  const peaks = rows.map((down) => columns.map((across) => peak(down, across)));
  return { rows, columns, each: (of) => peaks.map((line) => line.map(([row, column]) => of(row, column))) };
}

function pointer(text, y) {
  const font = { color: colour("card"), size: 11 };
  const place = { xref: "paper", x: 0, xanchor: "right", y, showarrow: false };
  return { text: `<b>${text} ▸</b>`, ...place, font, bgcolor: colour("bad"), borderpad: 1 };
}

function latenessFigure(data, width) {
  const { heat_ms: heat, heat_rank: owner, rows, columns, spikes, full_heat_ms: top } = data.overview;
  const grid = pooled(heat, 72, Math.floor((width - 130) / 4));
  const unit = timeUnit(top);
  const rowOf = (rank) => grid.rows.findIndex((group) => rows[group.at(-1)][1] >= rank);
  const steps = (c) => span(columns.first_step[c], columns.last_step[c]);
  const cells = heatColours(`late by (${unit.name})`, {
    z: grid.each((r, c) => heat[r][c]).map((line) => inUnit(unit, line)),
    zmin: 0,
    zmax: top * unit.perMs,
    text: grid.each((r, c) => `rank ${owner[r][c]}, step ${steps(c)}<br>late by ${duration(heat[r][c])}`),
    customdata: grid.each((r, c) => [owner[r][c], columns.step[c]]),
    xgap: grid.columns.length <= 40 ? 1 : 0,
    ygap: grid.rows.length <= 32 ? 1 : 0,
  });
  const marks = {
    mode: "markers",
    x: spikes.map((c) => grid.columns.findIndex((group) => group.includes(c))),
    y: spikes.map((c) => rowOf(columns.rank[c])),
    customdata: spikes.map((c) => [columns.rank[c], columns.step[c]]),
    text: spikes.map((c) => `rank ${columns.rank[c]}, step ${columns.step[c]}<br>late by ${duration(columns.late_ms[c])}`),
    hoverinfo: "text",
    cliponaxis: false,
    marker: { symbol: "diamond", size: 10, color: colour("ink"), line: { color: colour("card"), width: 1 } },
  };
  const named = data.culprits.filter((rank) => data.rankIndex.has(rank)).slice(0, 4);
  const pointers = named.map((rank) => pointer(`rank ${rank}`, rowOf(rank)));
  const { ranks } = data.overview;
  const inStage = ranks.rank.filter((_, i) => data.culprit_stage !== null && ranks.stage[i] === data.culprit_stage);
  if (inStage.length) pointers.push(pointer(`stage ${data.culprit_stage}`, rowOf(inStage[inStage.length >> 1])));
  const firstSteps = grid.columns.map(([c]) => columns.first_step[c]);
  const underPointer = (y) => pointers.some((shown) => Math.abs(shown.y - y) < grid.rows.length / 20);
  const firstRanks = grid.rows.map(([r], y) => (underPointer(y) ? "" : rows[r][0]));
  return {
    traces: [cells, marks],
    layout: {
      height: Math.min(Math.max(grid.rows.length * 30 + 60, 190), 330),
      margin: { l: pointers.length ? 90 : 4, r: 10, t: 8, b: 4 },
      showlegend: false,
      annotations: pointers,
      xaxis: labelledAxis("step", firstSteps, width / 90, { range: [-0.5, firstSteps.length - 0.5] }),
      yaxis: labelledAxis("rank", firstRanks, 16, { range: [firstRanks.length - 0.5, -0.5], title: { text: "rank", standoff: pointers.length ? 48 : 16 } }),
    },
  };
}

// Plotly would put ticks between whole steps, and shorten large numbers.
function stepAxis(steps, recorded) {
  // A few short windows far apart would shrink to dots, so their steps are spaced evenly.
  if (steps.at(-1) - steps[0] > 2 * recorded) return axis("step (recorded ones only)", { type: "category", nticks: isNarrow() ? 4 : 12 });
  return axis("step", { tickformat: "d", dtick: steps.at(-1) - steps[0] < 10 ? 1 : undefined });
}

// On a linear axis, one long stall would flatten every other step.
function stepTimeAxis(points, unit) {
  const [top, level] = [highest(points.step_ms), highest(points.p50_ms)];
  if (level > 0 && top > 5 * level) return axis(`step time (${unit.name}, log scale)`, { type: "log", dtick: top > 100 * level ? 1 : "D2", tickformat: "~r" });
  return axis(`step time (${unit.name})`, { range: [0, top * unit.perMs * 1.1] });
}

function stepTimeFigure({ overview: { points, change_steps: changes }, steps, ideal_step_s: ideal }) {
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
  const traces = [
    series("step time", points.step_ms, dots),
    line("p50", points.p50_ms, "blue", "solid"),
    line("p95", points.p95_ms, "orange", "dash"),
    line("p99", points.p99_ms, "purple", "dot"),
  ];
  if (ideal) traces.push(line("ideal", points.step.map(() => ideal * 1000), "green", "longdash"));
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

function historyFigure({ overview: { columns }, steps }, history) {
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
