// The fleet page's one chart: waste over time.

function trendFigure({ trend, previous_waste }) {
  const dated = (ms) => new Date(ms).toISOString();
  const percents = trend.waste_fraction.map((share) => (share === null ? null : 100 * share));
  const traces = [
    {
      type: "bar",
      name: "this period",
      x: trend.start_ms.map((start, i) => dated((start + trend.end_ms[i]) / 2)),
      y: percents,
      customdata: trend.lost_gpu_hours,
      marker: { color: colour("red") },
      hovertemplate: "%{x}<br>%{y:.1f}%, %{customdata:,.3r} GPU-hours<extra></extra>",
    },
  ];
  if (previous_waste !== null) {
    traces.push({
      mode: "lines",
      name: "the period before",
      x: [trend.start_ms[0], trend.end_ms.at(-1)].map(dated),
      y: [100 * previous_waste, 100 * previous_waste],
      line: { color: colour("ink"), dash: "dash", width: 1.5 },
      hoverinfo: "skip",
    });
  }
  const layout = {
    height: 270,
    xaxis: axis("time (UTC)", { type: "date", showgrid: false }),
    yaxis: axis("GPU time lost (%)", { rangemode: "tozero" }),
  };
  return { traces, layout };
}

const start = (data) => draw("trend", () => trendFigure(data));
