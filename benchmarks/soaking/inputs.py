"""The files that the soak ingests."""

import random
import shutil
from pathlib import Path

WRITERS, PIECE_STEPS, RANKS, SLOW_RANK = 8, 50, 4, 2
HEADER = "step,rank,host,timestamp,step_time,wait_time\n"
_EXAMPLE = Path(__file__).parents[2] / "data" / "gloo-slow-rank"
_EPOCH_S = 1_700_000_000


def write_inputs(folder: Path) -> None:
    shutil.copytree(_EXAMPLE, folder / "traces")
    chance, ranks = random.Random(0), range(RANKS)
    for index in range(WRITERS):
        steps = range(PIECE_STEPS * index, PIECE_STEPS * (index + 1))
        rows = [f"{s},{r},{chance.uniform(1, 1.1):.4f},gpu-{r}" for s in steps for r in ranks]
        (folder / f"piece-{index}.csv").write_text(
            "\n".join(["step,rank,step_time,host", *rows, ""])
        )
    samples = (f"{_EPOCH_S + s},gpu-0,0,DCGM_FI_DEV_GPU_TEMP,{60 + s % 9}\n" for s in range(100))
    (folder / "telemetry.csv").write_text("timestamp,host,gpu,metric,value\n" + "".join(samples))
    _write_looks(folder)
    # The job `restarted` of the released lake has three ranks, and has got to step 59.
    resumed = timed_rows(range(50, 80), _EPOCH_S + 1200, ranks=3)
    (folder / "resumed.csv").write_text(HEADER + resumed)


def timed_rows(
    steps: range, began_s: float, *, slow: bool = False, host: str = "gpu", ranks: int = RANKS
) -> str:
    """Lines under HEADER, of a job whose steps start a second and a half apart."""
    lines = []
    for step in steps:
        chance = random.Random(step)
        work = [chance.uniform(1, 1.02) + 0.4 * (slow and r == SLOW_RANK) for r in range(ranks)]
        start, length = began_s + 1.5 * step, max(work) + 0.05
        lines += [
            f"{step},{rank},{host}-{rank},{start:.3f},{length:.4f},{length - own:.4f}\n"
            for rank, own in enumerate(work)
        ]
    return "".join(lines)


def _write_looks(folder: Path) -> None:
    """One job's folder at three moments. Two end in mid-line, and the last shows a restart."""
    before = HEADER + timed_rows(range(100), _EPOCH_S)
    whole = before + timed_rows(range(80, 120), _EPOCH_S + 600, host="spare")
    for look, size in enumerate((len(before) // 2, len(before) - 3, len(whole))):
        (live := folder / f"look-{look}" / "live").mkdir(parents=True)
        (live / "steps.csv").write_text(whole[:size])
