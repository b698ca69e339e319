// One step, a row per rank.

const ACTIVITIES = {
  compute: ["compute", "blue"],
  own_work: ["own work, with its gaps", "blue"],
  forward: ["forward", "sky"],
  backward: ["backward", "blue"],
  other_work: ["other work", "sky"],
  optimizer: ["optimizer", "green"],
  data_loading: ["data loading", "orange"],
  gc: ["garbage collection", "yellow"],
  checkpoint: ["checkpoint", "purple"],
  transfer: ["transfer", "grey"],
  wait: ["waiting for peers", "red"],
  unmeasured: ["unmeasured", "grey"],
  idle: ["idle (bubble)", "pale"],
};

const PATTERNS = { wait: "/", unmeasured: "." };

// The key is HTML, which wraps on a phone where the library's own would cover the chart.
function showKey(id, segments) {
  const present = Object.entries(ACTIVITIES).filter(([activity]) => segments.activity.includes(activity));
  const entries = present.map(([activity, [name, hue]]) => {
    const [entry, swatch] = [element("span", name, { className: "key" }), element("i")];
    const paint = `var(--${hue})`;
    if (activity === "unmeasured") swatch.className = activity;
    else swatch.style.background = activity === "wait" ? `repeating-linear-gradient(135deg, ${paint} 0 1.5px, transparent 0 4px)` : paint;
    entry.prepend(swatch);
    return [entry, " "];
  });
  byId(`${id}-key`).replaceChildren(...entries.flat());
}

// `rows` are { key, label }; `segments` has the columns rank (a key), activity, start_ms and duration_ms.
function timelineFigure(rows, segments, endMs) {
  const unit = timeUnit(endMs);
  const position = new Map(rows.map((row, index) => [row.key, index]));
  const traces = Object.entries(ACTIVITIES).map(([activity, [name, hue]]) => {
    const own = indices(segments.rank.length).filter((i) => segments.activity[i] === activity);
    const column = (values) => own.map((i) => values[i]);
    const hatched = { shape: PATTERNS[activity], size: 6, solidity: 0.3, fgcolor: colour(hue), fgopacity: 1, bgcolor: colour("card") };
    return {
      type: "bar",
      orientation: "h",
      name,
      y: column(segments.rank).map((key) => position.get(key)),
      base: inUnit(unit, column(segments.start_ms)),
      x: inUnit(unit, column(segments.duration_ms)),
      customdata: column(segments.rank),
      hovertext: column(segments.duration_ms).map((ms) => `${name}, ${duration(ms)}`),
      hoverinfo: "text",
      width: 0.8,
      marker: { color: colour(hue), line: { width: 0 }, pattern: activity in PATTERNS ? hatched : {} },
    };
  });
  const labels = rows.map((row) => row.label);
  return {
    traces: traces.filter((trace) => trace.x.length),
    layout: {
      height: 56 + rows.length * (rows.length > 8 ? 17 : 26),
      barmode: "overlay",
      showlegend: false,
      xaxis: axis(`time from the step's start (${unit.name})`, { range: [0, endMs * unit.perMs] }),
      yaxis: labelledAxis("", labels, rows.length, { range: [rows.length - 0.5, -0.5], ticksuffix: " " }),
    },
  };
}

const timelineEnd = (segments) => highest(segments.start_ms.map((start, i) => start + segments.duration_ms[i]));

// Draws the `recorded` or the `ideal` segments of a job's step into the chart of that name.
function drawTimeline(id, timeline, endMs, links) {
  const row = ({ rank, stage, blamed }) => {
    const name = stage === null || isNarrow() ? `rank ${rank}` : `stage ${stage} · rank ${rank}`;
    return { key: rank, label: blamed ? `<b><span style="color:${colour("bad")}">${name}</span></b>` : name };
  };
  const pick = ({ customdata: rank, hovertext }) => ({ text: `Rank ${rank}: ${hovertext}`, links: [[`open rank ${rank}`, links.rank(rank)]] });
  showKey(id, timeline[id]);
  return draw(id, () => timelineFigure(timeline.rows.map(row), timeline[id], endMs), { pick });
}
