"""Is the job slow, who is late, why, and at what cost?"""

from laggard.analysis.diagnosis.results import DEFAULT_MIN_LOSS, Diagnosis
from laggard.analysis.diagnosis.stored import diagnosis_of
from laggard.api.targets import Location, Target, narrowed, resolve
from laggard.kernels.devices import preferring
from laggard.lake import Lake
from laggard.readers.base import ReadOptions


def diagnose(
    target: Target,
    *,
    lake: Lake | Location | None = None,
    min_loss: float = DEFAULT_MIN_LOSS,
    job: str | None = None,
    hosts: Location | None = None,
    options: ReadOptions | None = None,
    scheduler: str | None = None,
    steps: tuple[int, int] | None = None,
    since: str | None = None,
    device: str = "auto",
) -> Diagnosis:
    """Diagnose a job in the lake, or files and folders of raw input, which are ingested first.

    A cause is reported if it costs at least `min_loss` of the time over the steps it spans.
    `steps` (an inclusive range) and `since` (a time, or a length such as "2h") judge only a part of
    the job, and that diagnosis is not stored. `device` runs its scans, with the same results.
    """
    with preferring(device):
        stored = resolve(
            target, lake=lake, job=job, hosts=hosts, options=options, scheduler=scheduler
        )
        return diagnosis_of(narrowed(stored, steps, since), min_loss)
