"""Generate traces or step tables with planted faults, and the truth about them."""

import json
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from laggard.errors import InputError
from laggard.simulate.checks import require, within
from laggard.simulate.synthetic.hosts import place_ranks
from laggard.simulate.synthetic.kineto import write_traces
from laggard.simulate.synthetic.output import write_stray_files
from laggard.simulate.synthetic.run import Simulation
from laggard.simulate.synthetic.spec import RANK_LISTS, Fault, Job, Layout, Noise, Recording
from laggard.simulate.synthetic.step_table import write_step_tables
from laggard.simulate.synthetic.truth import Truth, find_truth, truth_path

__all__ = ["Fault", "Layout", "Noise", "Recording", "Truth", "synth", "truth_path"]

# Traces are timed in memory, at 24 bytes an operation, and take over 1 kB each on disk.
_MAX_TRACE_OPERATIONS = 200_000_000


def synth(
    out: str | PathLike[str],
    *,
    ranks: int = 8,
    steps: int = 20,
    layout: Layout | None = None,
    faults: Sequence[Fault | str] = (),
    noise: Noise | None = None,
    recording: Recording | None = None,
    compute_ms: float = 200.0,
    first_step: int = 0,
    run_ahead: bool = False,
    seed: int = 0,
) -> Truth:
    """Write a job into the new or empty folder `out`, and its truth beside that folder.

    A fault is a `Fault`, or text such as "slow_worker:ranks=3,size=0.3,first_step=10".
    """
    job = Job(
        ranks=ranks,
        steps=steps,
        layout=layout or Layout(),
        faults=[Fault.parse(fault) if isinstance(fault, str) else fault for fault in faults],
        noise=noise or Noise(),
        compute_ms=compute_ms,
        first_step=first_step,
        run_ahead=run_ahead,
        seed=seed,
    )
    recording = recording or Recording()
    simulation = Simulation(job)
    _check(simulation, recording)
    hosts = place_ranks(job, recording)
    folder = Path(out)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise InputError(
                folder,
                "the folder is not empty, and its files would mix with the generated "
                "job; give a new or empty folder",
            )
        write = write_traces if recording.kind == "kineto" else write_step_tables
        write(simulation, recording, hosts, folder)
        if recording.stray_files:
            write_stray_files(folder)
        truth = find_truth(simulation, recording, hosts, str(folder))
        truth_path(folder).write_text(json.dumps(truth.to_dict()) + "\n")
    except OSError as error:
        raise InputError(folder, f"cannot write there: {error.strerror or error}") from error
    return truth


def _check(simulation: Simulation, recording: Recording) -> None:
    job = simulation.job
    for name in RANK_LISTS:
        for rank in getattr(recording, name):
            within(0, job.ranks - 1, **{name: rank})
    within(1, job.steps, pieces=recording.pieces)
    if recording.restart_step is not None:
        last = job.first_step + job.steps - 1
        within(job.first_step + 1, last, restart_step=recording.restart_step)
    require(job.steps > 1 or not recording.cut_window, "cut_window needs at least two steps")
    if recording.kind != "kineto":
        require(not job.run_ahead, "run_ahead applies only to kineto output")
        return
    require(
        job.steps * len(simulation.program) * job.stage_width <= _MAX_TRACE_OPERATIONS,
        "these traces would take over 100 GB: ask for fewer steps or ranks, or for a step table",
    )
