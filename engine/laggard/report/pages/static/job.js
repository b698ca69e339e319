// The job page: draws its figures, and shows the rank or step that the reader picks.

async function start(data) {
  const { overview } = data;
  data.rankIndex = new Map(overview?.ranks.rank.map((rank, index) => [rank, index]));
  // The fragment holds the choice, so that a link can lead to one rank or step.
  const pick = (rank, step) => {
    const fragment = [rank === undefined ? "" : `rank-${rank}`, step === undefined ? "" : `step-${step}`];
    location.hash = fragment.filter(Boolean).join("+");
    return follow(data);
  };
  if (overview) {
    await draw("lateness", (width) => latenessFigure(data, width), (point) => pick(...point.customdata));
    await draw("step-time", () => stepTimeFigure(data), (point) => pick(undefined, Number(point.x)));
    data.pickRank = (point) => pick(point.customdata, Number(byId("step-choice").value));
    byId("step-choice").onchange = (event) => pick(undefined, Number(event.target.value));
    await showStep(data, data.timelines[0]?.step ?? overview.points.step[0]);
    addEventListener("hashchange", () => follow(data));
    await follow(data);
  }
  await draw("whatif", (width) => whatIfFigure(data.whatif, width), (point) => pick(...point.customdata));
  await Promise.all(data.telemetry.map((metric, index) => draw(`telemetry-${index}`, () => telemetryFigure(metric))));
}

async function follow(data) {
  const [rank, step] = ["rank", "step"].map((name) => location.hash.match(`${name}-(\\d+)`)?.[1]);
  if (!data.overview) return;
  if (step !== undefined && step !== byId("step-choice").value) await showStep(data, Number(step));
  if (rank !== undefined) await showRank(data, Number(rank));
  if ((rank ?? step) !== undefined) byId(rank === undefined ? "step" : "rank").scrollIntoView({ block: "nearest" });
}

function tile(label, value) {
  const node = element("div", "", { className: "tile" });
  const figure = element("dd", "", { className: "figure" });
  figure.append(value);
  node.append(element("dt", label), figure);
  return node;
}

async function showRank(data, rank) {
  const { ranks, history_ms: histories } = data.overview;
  const index = data.rankIndex.get(rank);
  const of = (column) => ranks[column][index] ?? null;
  const timed = (column) => (of(column) === null ? null : duration(of(column)));
  const worst = `${timed("worst_late_ms")} in step ${of("worst_step")}`;
  const facts = {
    Host: of("host"),
    GPU: of("gpu"),
    Stage: of("stage"),
    Replica: of("replica"),
    "Mean work": timed("work_ms"),
    "Mean step": timed("step_ms"),
    "Mean lateness": timed("late_ms"),
    "Latest by": of("worst_late_ms") === null ? null : element("a", worst, { href: `#step-${of("worst_step")}` }),
  };
  const known = Object.entries(facts).filter(([, value]) => value !== null);
  const role = data.culprits.includes(rank) ? ", a culprit" : "";
  byId("rank").hidden = false;
  byId("rank-title").textContent = `Rank ${rank}${role}${index === undefined ? ": no detail in this file" : ""}`;
  byId("rank-facts").replaceChildren(...known.map(([label, value]) => tile(label, value)));
  byId("rank-history").hidden = !(rank in histories);
  if (rank in histories) await draw("rank-history", () => historyFigure(data, histories[rank]));
}

function stepFacts(data, step, timeline) {
  const { points } = data.overview;
  const at = points.step.indexOf(step);
  const facts = at < 0 ? [] : [`It took ${duration(points.step_ms[at])}.`];
  if (points.late_ms[at] > 0) facts.push(`Rank ${points.latest_rank[at]} was the latest, by ${duration(points.late_ms[at])}.`);
  if (!timeline) return [...facts, `Its timeline is not in this file; "laggard report --step ${step}" makes one with it.`];
  const shown = new Set(timeline.recorded.rank).size;
  if (shown < data.ranks_seen) facts.push(`${shown} of ${data.ranks_seen.toLocaleString("en")} ranks are shown.`);
  if (timeline.recorded.activity.every((name) => name === "other_work")) facts.push("Waiting was not measured, so it is drawn as work.");
  else if (timeline.schematic) facts.push("Only totals were recorded, so the order of the parts is assumed.");
  else if (!timeline.one_clock) facts.push("Clocks are not aligned, so each rank is drawn from its own start.");
  return facts;
}

function timelineRow(data, rank) {
  const stage = data.overview.ranks.stage[data.rankIndex.get(rank)] ?? null;
  const name = stage === null || isNarrow() ? `rank ${rank}` : `stage ${stage} · rank ${rank}`;
  const blamed = data.culprits.includes(rank) || (stage !== null && stage === data.culprit_stage);
  return { key: rank, stage, label: blamed ? `<b><span style="color:${colour("bad")}">${name}</span></b>` : name };
}

async function showStep(data, step) {
  const timeline = data.timelines.find((held) => held.step === step);
  const steps = [...new Set([step, ...data.timelines.map((held) => held.step)])].sort((a, b) => a - b);
  byId("step-choice").replaceChildren(...steps.map((s) => element("option", s, { selected: s === step })));
  byId("step-facts").textContent = stepFacts(data, step, timeline).join(" ");
  byId("recorded").hidden = byId("recorded-key").hidden = !timeline;
  byId("ideal-part").hidden = !timeline?.ideal;
  if (!timeline) return;
  const { recorded, ideal } = timeline;
  const rows = () => [...new Set(recorded.rank)].map((rank) => timelineRow(data, rank)).sort((a, b) => a.stage - b.stage);
  const end = Math.max(timelineEnd(recorded), ideal ? timelineEnd(ideal) : 0);
  showKey("recorded", recorded);
  if (ideal) showKey("ideal", ideal);
  await draw("recorded", () => timelineFigure(rows(), recorded, end), data.pickRank);
  if (ideal) await draw("ideal", () => timelineFigure(rows(), ideal, end), data.pickRank);
}
