// What each part of a served page draws, by the part's name.

const jobAddress = document.querySelector("nav").dataset.job;
const links = {
  step: (step, rank) => `${jobAddress}/steps/${step}${rank === undefined ? "" : `?rank=${rank}`}`,
  rank: (rank) => `${jobAddress}/ranks/${rank}`,
};
const zoomQuery = (zoom) => Object.entries(zoom).filter(([, range]) => range).map(([name, range]) => `${name}=${rangeText(range)}`);

const heatMap = new HeatMap({
  links,
  remember: (zoom) => history.replaceState(null, "", [location.pathname, zoomQuery(zoom).join("&")].filter(Boolean).join("?")),
  detail: async (zoom) => dataOf(await fetchHtml([`${jobAddress}?part=charts`, ...zoomQuery(zoom)].join("&"))).overview,
});
for (const name of ["steps", "ranks"]) heatMap.zoom[name] = parseRange(new URLSearchParams(location.search).get(name));

function hostFigure({ unit, lines }) {
  const hues = ["blue", "orange", "green", "purple", "sky", "red", "grey", "ink"];
  const traces = lines.map(({ name, time_ms, value }, index) => ({
    name: plain(name),
    x: time_ms.map((ms) => new Date(ms).toISOString()),
    y: value,
    mode: value.length > 1 ? "lines" : "markers",
    line: { color: colour(hues[index % hues.length]), width: 1.5, dash: index < hues.length ? "solid" : "dot" },
  }));
  const legend = { orientation: "h", x: 0, y: 0, yref: "container", yanchor: "bottom" };
  const layout = { height: 270, legend, showlegend: Boolean(lines[0].name), xaxis: axis("time (UTC)", { type: "date" }), yaxis: axis(plain(unit)) };
  return { traces, layout };
}

// Each is given the part's data, and draws nothing where the part has no chart.
const DRAW_PART = {
  async charts(charts) {
    await heatMap.show(charts);
    // New steps must not undo a zoom that the reader is looking at.
    if (!byId("step-time").dataset.zoomed) await drawStepTime(charts, links);
  },
  costs: (costs) => drawCosts(costs, links),
  timeline: (timeline) => drawTimeline("recorded", timeline, timelineEnd(timeline.recorded), links),
  story: (timeline) => drawTimeline("ideal", timeline, highest([timeline.recorded, timeline.ideal].map(timelineEnd)), links),
  history: ({ overview, rank }) => drawHistory(overview, rank, links),
  telemetry: (charts) => Promise.all(charts.map((chart, index) => draw(`telemetry-${index}`, () => hostFigure(chart)))),
};
