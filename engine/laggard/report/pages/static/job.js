// A job's page as one file: draws its figures, and shows the rank or step that the reader picks.
// The address's fragment holds the choice, so that a link can lead to one rank, step or zoom.

const inFragment = (name) => location.hash.match(`[#+]${name}-([\\d-]+)`)?.[1];
const zoomInFragment = () => ({ steps: parseRange(inFragment("steps")), ranks: parseRange(inFragment("ranks")) });

function fragment({ rank, step }, zoom = heatMap.zoom) {
  const parts = { rank, step, steps: rangeText(zoom.steps), ranks: rangeText(zoom.ranks) };
  const given = Object.entries(parts).filter(([, value]) => value !== undefined && value !== "");
  return `#${given.map((pair) => pair.join("-")).join("+")}`;
}

let shownStep;
const links = { step: (step, rank) => fragment({ rank, step }), rank: (rank) => fragment({ rank }) };
const heatMap = new HeatMap({
  links,
  remember: (zoom) => history.replaceState(null, "", fragment({ rank: inFragment("rank"), step: inFragment("step") }, zoom)),
});

async function start(data) {
  const { overview } = data.charts;
  if (overview) {
    await heatMap.show(data.charts, zoomInFragment());
    await drawStepTime(data.charts, links);
    byId("step-choice").onchange = (event) => location.assign(links.step(Number(event.target.value)));
    await showStep(data, data.timelines[0]?.step ?? overview.points.step[0]);
    addEventListener("hashchange", () => follow(data));
    await follow(data);
  }
  await drawCosts(data.costs, links);
}

async function follow(data) {
  const [rank, step] = [inFragment("rank"), inFragment("step")];
  const zoom = zoomInFragment();
  if ((zoom.steps || zoom.ranks) && fragment({}, zoom) !== fragment({})) await heatMap.show(data.charts, zoom);
  if (step !== undefined && Number(step) !== shownStep) await showStep(data, Number(step));
  if (rank !== undefined) await showRank(data.charts, Number(rank));
  if ((rank ?? step) !== undefined) byId(rank === undefined ? "step" : "rank").scrollIntoView({ block: "nearest" });
}

function tile(label, value) {
  const node = element("div", "", { className: "tile" });
  const figure = element("dd", "", { className: "figure" });
  figure.append(value);
  node.append(element("dt", label), figure);
  return node;
}

async function showRank(charts, rank) {
  const { ranks, history_ms: histories } = charts.overview;
  const index = ranks.rank.indexOf(rank);
  const of = (column) => ranks[column][index] ?? null;
  const timed = (column, known = true) => (known && of(column) !== null ? duration(of(column)) : null);
  const worst = timed("worst_late_ms", charts.has_lateness);
  const facts = {
    [charts.restarted ? "Latest host" : "Host"]: of("host"),
    GPU: of("gpu"),
    Stage: of("stage"),
    Replica: of("replica"),
    "Mean work": timed("work_ms", charts.work_is_measured),
    "Mean step": timed("step_ms"),
    "Mean lateness": timed("late_ms", charts.has_lateness),
    "Latest by": worst && element("a", `${worst} in step ${of("worst_step")}`, { href: links.step(of("worst_step")) }),
  };
  const known = Object.entries(facts).filter(([, value]) => value !== null);
  const role = charts.culprits.includes(rank) ? ", a culprit" : "";
  byId("rank").hidden = false;
  byId("rank-title").textContent = `Rank ${rank}${role}${index < 0 ? ": no detail in this file" : ""}`;
  byId("rank-facts").replaceChildren(...known.map(([label, value]) => tile(label, value)));
  byId("rank-history").hidden = !charts.has_lateness || !(rank in histories);
  if (!byId("rank-history").hidden) await drawHistory(charts.overview, rank, links);
}

// What the step-time chart knows of a step whose timeline is not in the file.
function factsWithoutTimeline({ overview: { points }, has_lateness }, step) {
  const at = points.step.indexOf(step);
  if (at < 0) return "";
  const late = has_lateness && points.late_ms[at] > 0;
  return `It took ${duration(points.step_ms[at])}.${late ? ` Rank ${points.latest_rank[at]} was the latest, by ${duration(points.late_ms[at])}.` : ""}`;
}

async function showStep(data, step) {
  shownStep = step;
  const timeline = data.timelines.find((held) => held.step === step);
  const steps = [...new Set([step, ...data.timelines.map((held) => held.step)])].sort((a, b) => a - b);
  byId("step-choice").replaceChildren(...steps.map((s) => element("option", s, { selected: s === step })));
  byId("step-facts").textContent = timeline?.facts ?? factsWithoutTimeline(data.charts, step);
  byId("step-command").textContent = `laggard report --step ${step} --out step-${step}.html ${data.report_arguments}`;
  byId("step-missing").hidden = Boolean(timeline);
  byId("recorded").hidden = byId("recorded-key").hidden = !timeline;
  byId("ideal-part").hidden = !timeline?.ideal;
  for (const id of ["recorded", "ideal"]) showReadout(id, { text: "" });
  if (!timeline) return;
  const drawn = ["recorded", "ideal"].filter((id) => timeline[id]);
  const end = highest(drawn.map((id) => timelineEnd(timeline[id])));
  await Promise.all(drawn.map((id) => drawTimeline(id, timeline, end, links)));
}
