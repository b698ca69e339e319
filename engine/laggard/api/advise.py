"""What to do about a job's stragglers, ranked by predicted gain."""

from collections.abc import Sequence
from pathlib import Path

from laggard.analysis.diagnosis.results import DEFAULT_MIN_LOSS
from laggard.analysis.diagnosis.stored import diagnosis_of
from laggard.analysis.replay.profile import Workers
from laggard.api.targets import Location, Target, resolve
from laggard.errors import UsageError
from laggard.lake import Lake, StoredJob
from laggard.readers.tables.lengths import read_lengths
from laggard.simulate.advice import ranking
from laggard.simulate.advice.packing import Packing, pack
from laggard.simulate.advice.ranking import Advice
from laggard.simulate.advice.remedy import Facts
from laggard.units import counted

_MOST_LAYERS = 10_000


def advise(
    target: Target,
    *,
    layers: int | None = None,
    split: Sequence[int] = (),
    lengths: Location | None = None,
    sequences_per_step: int | None = None,
    min_loss: float = DEFAULT_MIN_LOSS,
    lake: Lake | Location | None = None,
) -> Advice:
    """Rank the mitigations that address a cause found in the job.

    `layers` (spread evenly today) or `split` (each stage's layers today) gives a split in whole
    layers. `lengths` is a file of sequence lengths to pack, `sequences_per_step` at a time.
    """
    job = resolve(target, lake=lake)
    facts = Facts(_split(job, layers, tuple(split)), _packing(job, lengths, sequences_per_step))
    return ranking.advise(job, diagnosis_of(job, min_loss), facts, min_loss)


def _split(job: StoredJob, layers: int | None, split: tuple[int, ...]) -> tuple[int, ...]:
    if layers is None and not split:
        return ()
    stages = len(Workers.of(job).stages)
    if layers is not None:
        if split or layers % stages:
            raise UsageError(
                f"give either --layers, which must be a multiple of the {stages} stages, or "
                "--split with the layers that each stage holds today"
            )
        split = (layers // stages,) * stages
    if len(split) != stages:
        raise UsageError(
            f"the job has {counted(stages, 'stage')}, and the split {len(split)}; give --split "
            "one number of layers for each stage"
        )
    if any(count < 1 for count in split) or sum(split) > _MOST_LAYERS:
        raise UsageError(
            f"each stage needs a layer, and the model may have at most {_MOST_LAYERS:,} layers"
        )
    return split


def _packing(job: StoredJob, lengths: Location | None, per_step: int | None) -> Packing | None:
    if per_step is not None and (lengths is None or per_step < 1):
        raise UsageError(
            "--sequences-per-step must be a positive number, and needs a file of lengths "
            "(--lengths)"
        )
    if lengths is None:
        return None
    layout = job.info.layout
    replicas = layout.get("data") or max(map(len, Workers.of(job).stages.values()))
    return pack(read_lengths(Path(lengths)), replicas, layout.get("microbatches", 1), per_step)
