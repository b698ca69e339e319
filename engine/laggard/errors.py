"""Expected failures. The command line prints these as one message, without a traceback."""

from os import PathLike


class LaggardError(Exception):
    """Base of every failure that is not a bug in Laggard."""


class UsageError(LaggardError, ValueError):
    """The arguments make no sense (exit status 2)."""


class LakeError(LaggardError):
    """The lake cannot be read or written (exit status 1)."""


class InputError(LaggardError):
    """An input cannot be used (exit status 1)."""

    def __init__(self, source: str | PathLike[str], cause: str) -> None:
        # Both go to the base class so that the error survives pickling between workers.
        super().__init__(str(source), cause)
        self.source = str(source)
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.source}: {self.cause}"
