"""The input from which commit 3941945 wrote tests/lake/format-1-runs."""

from support.health_files import history, write_dumps
from support.lockstep import noisy_work
from support.runs import Attempt


def slow_attempt():
    """Rank 1 is slow on host b, in steps 0 to 39."""
    work = noisy_work(40, 3)
    work[:, 1] *= 1.5
    return Attempt(work, "abc")


def later_attempt(steps=30):
    """It resumes at step 30, with host e in place of b."""
    return Attempt(noisy_work(60, 3, seed=1)[:steps], "aec", first_step=30, at_s=600)


def write_hang(folder, at=0):
    """Rank 1 never reaches the fifth collective."""
    entries = {rank: history(4, 4 if rank == 1 else 5, at=at) for rank in range(3)}
    write_dumps(folder, entries, {"0": [0, 1, 2]})
    return folder
