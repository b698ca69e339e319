"""Damages the Kineto files of a folder, and reads back what the lake made of them."""

import gzip
import json

import numpy as np
import polars as pl

import laggard
from laggard.analysis.replay.profile import Part
from laggard.analysis.replay.windows import graph_model


def rewrite(folder, change, *, into=None):
    """`change(rank, events)` edits a rank's events in place, or returns others."""
    into = into or folder
    into.mkdir(exist_ok=True)
    for path in sorted(folder.glob("*.json*")):
        trace = json.loads((gzip.open if path.suffix == ".gz" else open)(path, "rb").read())
        changed = change(trace["distributedInfo"]["rank"], trace["traceEvents"])
        trace["traceEvents"] = trace["traceEvents"] if changed is None else changed
        (into / path.name.removesuffix(".gz")).write_text(json.dumps(trace))
    return into


def set_clock(events, moment_us, by_us):
    """From that moment on, the clock shows `by_us` more."""
    for event in (event for event in events if event["ph"] == "X"):
        if event["ts"] >= moment_us:
            event["ts"] += by_us
        elif event["ts"] + event["dur"] > moment_us:
            event["dur"] += by_us


def marker(events, step):
    return next(e for e in events if e.get("name") == f"ProfilerStep#{step}")


def stored(folder):
    return laggard.Lake().job(laggard.ingest(folder).job)


def unmeasured(job):
    """The ranks and steps whose time is unmeasured, in the lake and in the model alike."""
    steps = job.read("steps").filter(pl.col("work_ns").is_null())
    assert all(steps[name].is_null().all() for name in job.info.measured)
    cells = set(steps.select("rank", "step").rows())
    profile = graph_model(job).profile
    for spent in (profile.own, *profile.parts.values()):
        step, rank = np.nonzero(np.isnan(spent) & ~np.isnan(profile.step_ns))
        assert set(zip(profile.workers.rank[rank], profile.steps[step], strict=True)) == cells
    return cells


def replayed_cost(job, culprit):
    """What a replay saves once the culprit computes as its stage does, where it was measured."""
    model = graph_model(job)
    compute, stage = model.profile.parts[Part.COMPUTE], model.profile.workers.stage
    peers = (stage == stage[culprit]) & (np.arange(len(stage)) != culprit)
    extra = np.zeros_like(compute)
    extra[:, culprit] = compute[:, culprit] - np.nanmedian(compute[:, peers])
    measured = ~np.isnan(extra[:, culprit])
    saved = model.replayed - model.step_times(model.saving(Part.COMPUTE, extra))
    assert np.allclose(model.replayed.sum(), model.recorded_times().sum(), rtol=0.03)
    return saved[measured].sum() / model.replayed[measured].sum()


def warnings_of(job):
    return " ".join(job.info.warnings)
