"""Carries one attempt of one recording, window by window, from evidence to priced claims."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import islice

from laggard.analysis.diagnosis.claims import claims_in
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.excess.job_wide import lowest_levels
from laggard.analysis.diagnosis.excess.unclaimed import Levels, Unclaimed
from laggard.analysis.diagnosis.price import Priced, price
from laggard.analysis.replay.calibration import calibrated
from laggard.analysis.replay.model import Model
from laggard.analysis.replay.windows import Window, graph_model, window_builders
from laggard.kernels.threads import run_parallel, thread_count
from laggard.lake import StoredJob

# So many of a profile's steps are enough to show how lateness travels.
_PROFILED_STEPS = 8
# Each window in hand takes about 150 MiB.
_MOST_AT_ONCE = 6


def priced_windows(
    job: StoredJob,
    min_loss: float,
    *,
    overlap: bool = False,
    detect: bool = True,
    whole_job: StoredJob | None = None,
    earlier: Levels | None = None,
) -> Iterator[tuple[Evidence, list[Priced]]]:
    """With `overlap`, a fault at the seam of two windows is seen whole in one of them.

    If `whole_job` has a profile beside this recording, its graph prices the claims. `earlier` has
    the levels of the attempt before.
    """
    graph = cache(lambda: _graph_beside(job, whole_job) if whole_job else None)

    def opened(build: Callable[[], Window]) -> tuple[Unclaimed, Levels]:
        window = build()
        evidence = Evidence(job, window.model, window.checked, min_loss, window.repeated)
        everything = Unclaimed.all_of(evidence)
        more_follow = detect and evidence.profile.steps[-1] != job.info.last_step
        return everything, lowest_levels(everything) if more_follow else {}

    def priced(everything: Unclaimed) -> tuple[Evidence, list[Priced]]:
        evidence, claims = everything.evidence, claims_in(everything) if detect else []
        if claims and (profile := graph()):
            evidence = replace(evidence, model=calibrated(evidence.model, profile))
        return evidence, price(evidence, claims)

    builders = window_builders(job, overlap=overlap) if job.info.steps else iter(())
    earlier = earlier or {}
    while wave := list(islice(builders, min(thread_count(), _MOST_AT_ONCE))):
        surveys = []
        for everything, own in run_parallel(opened, wave):
            surveys.append(replace(everything, earlier_levels=earlier))
            earlier = {**earlier, **{key: min(ns, earlier.get(key, ns)) for key, ns in own.items()}}
        yield from run_parallel(priced, surveys)


def _graph_beside(table: StoredJob, whole_job: StoredJob) -> Model | None:
    """From the latest profile of as many ranks: a restart on as many keeps the layout."""
    profile = None if "trace" in table.recordings else whole_job.recording("trace")
    for view in reversed(profile.attempts()) if profile else ():
        last = view.info.last_step
        if last is not None and view.info.steps and view.info.world_size == table.info.world_size:
            return graph_model(view, (last - _PROFILED_STEPS + 1, last))
    return None
