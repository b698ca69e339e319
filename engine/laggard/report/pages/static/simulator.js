// The barrier model. A test holds its numbers to those of `laggard simulate barrier`.

const REACH = 9;
const GRID = 0.002;
// The chance that a normal variable exceeds -REACH + i * GRID.
const UPPER_TAIL = indices((2 * REACH) / GRID + 1).fill(0);
for (let i = UPPER_TAIL.length - 2; i >= 0; i--) {
  const z = -REACH + (i + 0.5) * GRID;
  UPPER_TAIL[i] = Math.min(UPPER_TAIL[i + 1] + (GRID * Math.exp((-z * z) / 2)) / Math.sqrt(2 * Math.PI), 1);
}

function chanceAllBelow(z, count) {
  if (count === 0 || z >= REACH - GRID) return 1;
  if (z <= -REACH) return 0;
  const at = (z + REACH) / GRID;
  const i = Math.floor(at);
  return Math.exp(count * Math.log1p(-(UPPER_TAIL[i] + (at - i) * (UPPER_TAIL[i + 1] - UPPER_TAIL[i]))));
}

// The mean of a maximum is the integral of the chance that it has not yet been reached.
function longestCompute({ gpus, slow_gpus: slow, slow_speed: speed, compute_ms: compute, variability: noise }) {
  const longest = slow ? compute / speed : compute;
  if (!noise) return longest;
  const [low, high] = [Math.max(1 - REACH * noise, 0) * longest, (1 + REACH * noise) * longest];
  const width = (high - low) / 2000;
  const unreached = (t) =>
    1 - chanceAllBelow((t / compute - 1) / noise, gpus - slow) * chanceAllBelow(((t * speed) / compute - 1) / noise, slow);
  return indices(2000).reduce((sum, i) => sum + width * unreached(low + (i + 0.5) * width), low);
}

function outcome(job) {
  const step = job.load_ms + longestCompute(job) + job.allreduce_ms;
  const efficiency = (job.load_ms + job.compute_ms + job.allreduce_ms) / step;
  const lost = Math.max(1 - efficiency, 0) * job.gpus * 24;
  return {
    step_s: step / 1000,
    efficiency,
    useful_compute: job.compute_ms / step,
    reported_utilization: 1 - job.load_ms / step,
    lost_gpu_hours_per_day: lost,
    lost_cost_per_day: job.price === null ? null : lost * job.price,
  };
}

// A few GPUs spread over the noise, then the one that everyone waits for.
function oneStep(job) {
  const longest = longestCompute(job);
  const healthy = Math.min(job.gpus - Math.max(job.slow_gpus, 1), 5);
  const computes = [0, -0.8, 0.7, -0.3, 1.1].slice(0, healthy).map((z) => job.compute_ms * Math.max(1 + job.variability * z, 0));
  const segments = { rank: [], activity: [], start_ms: [], duration_ms: [] };
  const rows = [...computes.map((ms) => Math.min(ms, longest)), longest].map((compute, key) => {
    let now = 0;
    const parts = { data_loading: job.load_ms, compute, wait: longest - compute, transfer: job.allreduce_ms };
    for (const [activity, ms] of Object.entries(parts)) {
      Object.values(segments).forEach((column, i) => column.push([key, activity, now, ms][i]));
      now += ms;
    }
    return { key, label: key < healthy ? `GPU ${key}` : "<b>last GPU</b>" };
  });
  showKey("timeline", segments);
  return timelineFigure(rows, segments, timelineEnd(segments));
}

function curveFigure(job) {
  const sizes = indices(16).map((power) => 2 ** power).filter((gpus) => gpus >= job.slow_gpus);
  const points = (x, style) => ({
    x,
    y: x.map((gpus) => 100 * outcome({ ...job, gpus }).efficiency),
    hovertemplate: "%{x:,} GPUs: %{y:.1f}%<extra></extra>",
    ...style,
  });
  return {
    traces: [
      points(sizes, { mode: "lines", line: { color: colour("blue") } }),
      points([job.gpus], { mode: "markers", marker: { color: colour("red"), size: 11 } }),
    ],
    layout: {
      height: 210,
      showlegend: false,
      xaxis: axis("GPUs", { type: "log", tickvals: [1, 8, 64, 512, 4096, 32768], tickformat: "," }),
      yaxis: axis("efficiency (%)", { range: [0, 104] }),
    },
  };
}

function problemWith(job) {
  if (Object.entries(job).some(([name, value]) => (value === null ? name !== "price" : value < 0))) return "Give each field a number of 0 or more.";
  if (![job.gpus, job.slow_gpus].every(Number.isInteger) || job.gpus < 1) return "GPUs come in whole numbers, from 1.";
  if (job.slow_gpus > job.gpus) return "There are more slow GPUs than GPUs.";
  if (!job.slow_speed || job.slow_speed > 1 || job.variability > 1) return "Speed is above 0, and neither it nor noise is above 1.";
  return job.compute_ms ? "" : "Compute must take some time.";
}

function shown(name, value) {
  if (value === null) return "–";
  if (name === "step_s") return duration(value * 1000);
  if (name.startsWith("lost")) return value.toLocaleString("en", { maximumFractionDigits: value < 1000 ? 1 : 0 });
  return `${(100 * value).toFixed(1)}%`;
}

async function update(names) {
  const job = Object.fromEntries(names.map((name) => [name, byId(name).value === "" ? null : Number(byId(name).value)]));
  const problem = problemWith(job);
  byId("problem").textContent = problem;
  // Figures of the last valid input would pass for those of this one.
  byId("results").classList.toggle("void", Boolean(problem));
  if (problem) {
    for (const figure of document.querySelectorAll(".figure")) {
      figure.textContent = shown(figure.id, null);
      delete figure.dataset.value;
    }
    byId("command").textContent = "";
    for (const id of ["timeline", "curve"]) {
      drawings.delete(id);
      Plotly.purge(id);
    }
    return;
  }
  for (const [name, value] of Object.entries(outcome(job))) {
    byId(name).textContent = shown(name, value);
    byId(name).dataset.value = value;
  }
  const flags = names.filter((name) => job[name] !== null).map((name) => `--${name.replaceAll("_", "-")} ${job[name]}`);
  byId("command").textContent = `laggard simulate barrier ${flags.join(" ")}`;
  await Promise.all([draw("timeline", () => oneStep(job)), draw("curve", () => curveFigure(job))]);
}

function start(settings) {
  const names = Object.keys(settings);
  for (const name of names) {
    const [field, slider] = [byId(name), byId(`${name}-slider`)];
    const follow = () => (slider.value = slider.dataset.doubling ? Math.log2(field.value) : Number(field.value));
    field.value = settings[name] ?? "";
    follow();
    field.oninput = () => {
      follow();
      update(names);
    };
    slider.oninput = () => {
      field.value = slider.dataset.doubling ? 2 ** slider.value : slider.value;
      update(names);
    };
  }
  return update(names);
}
