"""Carries one attempt of one recording, window by window, from evidence to priced claims."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

from laggard.analysis.diagnosis.claims import claims_in
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.excess.job_wide import levels_held
from laggard.analysis.diagnosis.excess.unclaimed import Unclaimed
from laggard.analysis.diagnosis.price import Priced, price
from laggard.analysis.replay.calibration import calibrated
from laggard.analysis.replay.model import Model
from laggard.analysis.replay.windows import graph_model, windows
from laggard.lake import StoredJob

# So many of a profile's steps are enough to show how lateness travels.
_PROFILED_STEPS = 8


def priced_windows(
    job: StoredJob,
    min_loss: float,
    *,
    overlap: bool = False,
    detect: bool = True,
    whole_job: StoredJob | None = None,
) -> Iterator[tuple[Evidence, list[Priced]]]:
    """With `overlap`, a fault at the seam of two windows is seen whole in one of them.

    If `whole_job` has a profile beside this recording, its graph prices the claims.
    """
    levels: Mapping[object, float] = {}
    graph = cache(lambda: _graph_beside(job, whole_job) if whole_job else None)
    for window in windows(job, overlap=overlap) if job.info.steps else ():
        evidence = Evidence(job, window.model, window.checked, min_loss, window.repeated, levels)
        everything = Unclaimed.all_of(evidence)
        claims = claims_in(everything) if detect else []
        if claims and (profile := graph()):
            evidence = replace(evidence, model=calibrated(window.model, profile))
        yield evidence, price(evidence, claims) if detect else []
        if detect and evidence.profile.steps[-1] != job.info.last_step:
            levels = levels_held(everything)


def _graph_beside(table: StoredJob, whole_job: StoredJob) -> Model | None:
    """From the latest profile of as many ranks: a restart on as many keeps the layout."""
    profile = None if "trace" in table.recordings else whole_job.recording("trace")
    for view in reversed(profile.attempts()) if profile else ():
        last = view.info.last_step
        if last is not None and view.info.steps and view.info.world_size == table.info.world_size:
            return graph_model(view, (last - _PROFILED_STEPS + 1, last))
    return None
