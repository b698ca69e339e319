"""The step time without the stragglers."""

from collections.abc import Sequence

from laggard.analysis.diagnosis.stored import diagnosis_of
from laggard.analysis.replay import whatif as analysis
from laggard.analysis.replay.fixes import Fix
from laggard.analysis.replay.whatif import WhatIf
from laggard.api.targets import Location, Target, resolve
from laggard.lake import Lake


def whatif(
    target: Target, *, fixes: Sequence[str] = (), lake: Lake | Location | None = None
) -> WhatIf:
    """Replay a job as recorded, as ideal, and with each rank, stage and replica alone as recorded.

    `fixes` such as "rank=3", "host=gpu-5", "stage=2" or "cause=gc_pause" are replayed together.
    """
    parsed = [Fix.parse(text) for text in ([fixes] if isinstance(fixes, str) else fixes)]
    job = resolve(target, lake=lake)
    return analysis.with_diagnosis(analysis.whatif(job), job, diagnosis_of(job), parsed)
