"""What every node test comes down to."""

from dataclasses import dataclass

UNNAMED_TEST = "nccl-tests"


@dataclass(frozen=True, kw_only=True)
class SpeedRun:
    """One timed test of one GPU, one host or several hosts."""

    # "compute", or the collective.
    test: str
    # Empty if the file does not say.
    hosts: tuple[str, ...]
    ranks: int | None
    gpu: int | None = None
    # The process of a sweep that ran a test alone.
    rank: int | None = None
    device: str | None
    # Whatever else must be equal for two runs to compare, such as the data type.
    setup: str
    unit: str
    # By message or matrix size: the rates, in the order they were measured.
    rates: dict[int, list[float]]
    seconds: float | None = None
    # Wrong results or a crash.
    error: str | None = None
    complete: bool = True
    # The error is that results were wrong.
    wrong: bool = False


@dataclass(frozen=True, kw_only=True)
class SelfTest:
    """One verdict of a vendor's diagnostic, which names no host."""

    test: str
    gpu: int | None
    # "pass", "warn", "fail", "skip", or "error" if the diagnostic could not run.
    status: str
    message: str
