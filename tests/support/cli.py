"""Runs the command line in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

from laggard.cli import main


@dataclass
class Run:
    status: int
    bytes: bytes
    stderr: str

    @property
    def stdout(self):
        return self.bytes.decode()

    def json(self):
        """The output of a run that must have succeeded, parsed strictly."""
        assert self.status == 0, self.stderr
        return json.loads(self.stdout, parse_constant=_refuse)


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


class Capture(io.TextIOWrapper):
    def __init__(self, terminal=False):
        super().__init__(io.BytesIO(), encoding="utf-8", write_through=True)
        self.terminal = terminal

    def isatty(self):
        return self.terminal


def laggard(*arguments, terminal=False):
    """`laggard("jobs", "--format", "json").json()`; `terminal` makes standard output one."""
    out, err = Capture(terminal), Capture()
    with redirect_stdout(out), redirect_stderr(err):
        status = main([str(argument) for argument in arguments])
    return Run(status, out.buffer.getvalue(), err.buffer.getvalue().decode())
