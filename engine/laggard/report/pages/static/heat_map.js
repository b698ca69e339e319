// The heat map of lateness by rank and step, with its zoom and its keyboard.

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

const parseRange = (text) => {
  const found = text?.match(/(\d+)(?:\s*[-–]\s*(\d+))?/);
  return found ? [Number(found[1]), Number(found[2] ?? found[1])].sort((a, b) => a - b) : null;
};
const rangeText = (range) => range?.join("-") ?? "";

// The cells that a zoom shows. A zoom has `steps` and `ranks`, each an inclusive range or null.
function heatGrid(overview, zoom, width) {
  const { heat_ms: heat, heat_rank: owner, rows, columns } = overview;
  const meets = (range, first, last) => !range || (first <= range[1] && range[0] <= last);
  const down = indices(rows.length).filter((r) => meets(zoom.ranks, ...rows[r]));
  const across = indices(columns.step.length).filter((c) => meets(zoom.steps, columns.first_step[c], columns.last_step[c]));
  if (!down.length || !across.length) return null;
  const grid = pooled(down.map((r) => across.map((c) => heat[r][c])), 72, Math.floor((width - 130) / 4));
  return {
    ranks: grid.rows.map((group) => [rows[down[group[0]]][0], rows[down[group.at(-1)]][1]]),
    steps: grid.columns.map((group) => [columns.first_step[across[group[0]]], columns.last_step[across[group.at(-1)]]]),
    cells: grid.each((row, column) => {
      const [r, c] = [down[row], across[column]];
      return { rank: owner[r][c], step: columns.step[c], steps: span(columns.first_step[c], columns.last_step[c]), late: heat[r][c] };
    }),
  };
}

const placeIn = (ranges, value) => ranges.findIndex(([first, last]) => first <= value && value <= last);

function latenessFigure(charts, overview, grid, width) {
  const { columns, full_heat_ms: top } = overview;
  const unit = timeUnit(top);
  const each = (of) => grid.cells.map((line) => line.map(of));
  const cells = heatColours(`late by (${unit.name})`, {
    z: each(({ late }) => (late === null ? null : late * unit.perMs)),
    zmin: 0,
    zmax: top * unit.perMs,
    text: each(({ rank, steps, late }) => `rank ${rank}, step ${steps}<br>late by ${duration(late)}`),
    customdata: each(({ rank, step }) => [rank, step]),
    xgap: grid.steps.length * 10 < width - 130 ? 1 : 0,
    ygap: grid.ranks.length <= 32 ? 1 : 0,
  });
  const rowOf = (rank) => placeIn(grid.ranks, rank);
  const spikes = overview.spikes.filter((c) => rowOf(columns.rank[c]) >= 0 && placeIn(grid.steps, columns.step[c]) >= 0);
  const marks = {
    mode: "markers",
    x: spikes.map((c) => placeIn(grid.steps, columns.step[c])),
    y: spikes.map((c) => rowOf(columns.rank[c])),
    customdata: spikes.map((c) => [columns.rank[c], columns.step[c]]),
    text: spikes.map((c) => `rank ${columns.rank[c]}, step ${columns.step[c]}<br>late by ${duration(columns.late_ms[c])}`),
    hoverinfo: "text",
    cliponaxis: false,
    marker: { symbol: "diamond", size: 10, color: colour("ink"), line: { color: colour("card"), width: 1 } },
  };
  const height = Math.min(Math.max(grid.ranks.length * 30 + 60, 190), 330);
  const apart = (grid.ranks.length * 17) / (height - 60);
  const pointers = [];
  const crowded = (y) => pointers.some((shown) => Math.abs(shown.y - y) < apart);
  const point = (text, y) => y >= 0 && !crowded(y) && pointers.length < 4 && pointers.push(pointer(text, y));
  for (const rank of charts.culprits) point(`rank ${rank}`, rowOf(rank));
  const { ranks } = overview;
  const inStage = ranks.rank.filter((rank, i) => charts.culprit_stage !== null && ranks.stage[i] === charts.culprit_stage && rowOf(rank) >= 0);
  if (inStage.length) point(`stage ${charts.culprit_stage}`, rowOf(inStage[inStage.length >> 1]));
  const firstRanks = grid.ranks.map(([first], y) => (crowded(y) ? "" : first));
  const title = { text: "rank", standoff: pointers.length ? 48 : 16 };
  return {
    traces: [cells, marks],
    layout: {
      height,
      margin: { l: pointers.length ? 90 : 4, r: 10, t: 8, b: 4 },
      showlegend: false,
      hoverdistance: 6,
      annotations: pointers,
      xaxis: labelledAxis("step", grid.steps.map(([first]) => first), width / 90, { range: [-0.5, grid.steps.length - 0.5], fixedrange: false }),
      yaxis: labelledAxis("rank", firstRanks, 16, { range: [firstRanks.length - 0.5, -0.5], title, fixedrange: false }),
    },
  };
}

function scaleNote(overview, grid) {
  const merges = (ranges) => ranges.some(([first, last]) => first < last);
  const averaged = overview.columns.step.length < overview.steps;
  const notes = [
    merges(grid.ranks) && "A row shows its latest rank.",
    merges(grid.steps) && (averaged ? "A cell is a mean over steps." : "A column shows its worst step."),
    overview.spikes.length && "◆ marks one very late step.",
  ];
  return notes.filter(Boolean).join(" ");
}

class HeatMap {
  zoom = { steps: null, ranks: null };

  // `page.links` gives addresses, `page.remember(zoom)` puts a zoom in the page's own address, and
  // `page.detail(zoom)`, if there is one, fetches an overview of that part alone.
  constructor(page) {
    this.page = page;
  }

  async show(charts, zoom = this.zoom) {
    const [node, form] = [byId("lateness"), byId("zoom")];
    if (!node) return;
    Object.assign(this, { charts, zoom });
    Object.assign(node, { tabIndex: 0, onkeydown: (event) => this.onKey(event) }).setAttribute("role", "application");
    form.onsubmit = (event) => {
      event.preventDefault();
      this.zoomTo({ steps: parseRange(form.steps.value), ranks: parseRange(form.ranks.value) });
    };
    form.onreset = () => this.zoomTo({ steps: null, ranks: null });
    const zoomed = Boolean(zoom.steps || zoom.ranks);
    const overview = zoomed && this.page.detail ? await this.page.detail(zoom) : charts.overview;
    if (zoom !== this.zoom) return;
    if (zoom !== this.inForm) [form.steps.value, form.ranks.value, this.inForm] = [rangeText(zoom.steps), rangeText(zoom.ranks), zoom];
    const empty = !overview || !heatGrid(overview, zoom, 1000);
    node.hidden = empty;
    if (empty) return showReadout("lateness", { text: "Nothing was recorded for those steps and ranks." });
    const figure = (width) => {
      this.grid = heatGrid(overview, zoom, width);
      byId("lateness-scale").textContent = scaleNote(overview, this.grid);
      return latenessFigure(charts, overview, this.grid, width);
    };
    const pick = ({ text, customdata }) => this.readout(text, ...customdata);
    await draw("lateness", figure, { pick, zoom: (x, y) => this.onDrag(x, y) });
  }

  zoomTo(zoom) {
    this.cursor = null;
    showReadout("lateness", { text: "" });
    this.page.remember(zoom);
    return this.show(this.charts, zoom);
  }

  readout(text, rank, step) {
    const { links } = this.page;
    const both = [[`open step ${step}`, links.step(step, rank)], [`open rank ${rank}`, links.rank(rank)]];
    return { text: text.replace("<br>", ": "), links: both };
  }

  // From positions on the axes to the steps and ranks that stand there.
  onDrag(x, y) {
    const covered = (ranges, ends, before) => {
      if (!ends) return x || y ? before : null;
      const [low, high] = ends.map((at) => Math.min(Math.max(Math.round(at), 0), ranges.length - 1)).sort((a, b) => a - b);
      return [ranges[low][0], ranges[high][1]];
    };
    return this.zoomTo({ steps: covered(this.grid.steps, x, this.zoom.steps), ranks: covered(this.grid.ranks, y, this.zoom.ranks) });
  }

  // The cursor starts on the hottest cell.
  onKey(event) {
    const { cells } = this.grid;
    const moves = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (![...Object.keys(moves), "Enter", "+", "=", "-", "Escape"].includes(event.key)) return;
    event.preventDefault();
    if (["-", "Escape"].includes(event.key)) return this.onDrag();
    const peaks = cells.map((line) => highest(line.map(({ late }) => late)));
    const hottest = peaks.indexOf(highest(peaks));
    const start = [hottest, cells[hottest].findIndex(({ late }) => late === peaks[hottest])];
    const move = (this.cursor && moves[event.key]) || [0, 0];
    const sizes = [cells.length, cells[0].length];
    this.cursor = (this.cursor ?? start).map((at, i) => Math.min(Math.max(at + move[i], 0), sizes[i] - 1));
    const [y, x] = this.cursor;
    if (["+", "="].includes(event.key)) return this.onDrag([x - sizes[1] / 4, x + sizes[1] / 4], [y - sizes[0] / 4, y + sizes[0] / 4]);
    const choice = this.readout(byId("lateness").data[0].text[y][x], cells[y][x].rank, cells[y][x].step);
    showReadout("lateness", choice);
    if (event.key === "Enter") return location.assign(choice.links[0][1]);
    const frame = { type: "rect", x0: x - 0.5, x1: x + 0.5, y0: y - 0.5, y1: y + 0.5, line: { color: colour("link"), width: 2 } };
    return Plotly.relayout("lateness", { shapes: [frame] });
  }
}
