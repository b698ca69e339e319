"""Carries one attempt of one recording, window by window, from evidence to priced claims."""

from collections.abc import Iterator, Mapping

from laggard.analysis.diagnosis.claims import claims_in
from laggard.analysis.diagnosis.evidence import Evidence
from laggard.analysis.diagnosis.excess.job_wide import levels_held
from laggard.analysis.diagnosis.excess.unclaimed import Unclaimed
from laggard.analysis.diagnosis.price import Priced, price
from laggard.analysis.replay.windows import windows
from laggard.lake import StoredJob


def priced_windows(
    job: StoredJob, min_loss: float, *, overlap: bool = False, detect: bool = True
) -> Iterator[tuple[Evidence, list[Priced]]]:
    """With `overlap`, a fault at the seam of two windows is seen whole in one of them."""
    levels: Mapping[object, float] = {}
    for window in windows(job, overlap=overlap) if job.info.steps else ():
        evidence = Evidence(job, window.model, window.checked, min_loss, window.repeated, levels)
        everything = Unclaimed.all_of(evidence)
        yield evidence, price(evidence, claims_in(everything)) if detect else []
        if detect and evidence.profile.steps[-1] != job.info.last_step:
            levels = levels_held(everything)
