"""What `laggard run` tells the ranks through their environment, and the files they share."""

import math
import os
import re
from dataclasses import dataclass

OUT, DRILL, HANG_AFTER = "LAGGARD_OUT", "LAGGARD_DRILL", "LAGGARD_HANG_AFTER"
HOST, DISABLE, TRUST_TORCH = "LAGGARD_HOST", "LAGGARD_DISABLE", "LAGGARD_TRUST_TORCH"
# Set by a rank, so that the processes it starts do not pass for it: the first once it records, the
# second while it is in a process group.
RANK_PID, JOINED_PID = "LAGGARD_RANK_PID", "LAGGARD_JOINED_PID"
# The name of this package inside a job that `laggard run` started.
CARRIED_PACKAGE = "_laggard_recorder"

# Inside a job's folder.
CONTROL_FOLDER = ".laggard"
REQUESTS_FOLDER = f"{CONTROL_FOLDER}/requests"
EARLIER_FOLDER = f"{CONTROL_FOLDER}/earlier"
CAPTURES_FOLDER, DUMPS_FOLDER = "captures", "dumps"

# Why all ranks alike leave a step's waits untimed. Any other reason means that waits may hide.
LEFT_UNTIMED = SAMPLED_OUT, WARMING_UP, PROFILER_SWITCHED = (
    "sampled out",
    "warming up",
    "profiler switched",
)

# Opens the error of a rank that the job's own signal handler ended.
SIGNALLED = "Signalled"

_LONGEST_DELAY_S = 3600
_DRILL_FORM = "a drill is written rank=2,delay=50ms,from=100,steps=50"


@dataclass(frozen=True)
class Drill:
    """A delay planted on one rank."""

    rank: int
    delay_s: float
    first_step: int = 0
    steps: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Drill":
        pairs = [part.partition("=") for part in text.split(",")]
        given = {name.strip(): value.strip() for name, _, value in pairs}
        known = {"rank", "delay"} <= given.keys() <= {"rank", "delay", "from", "steps"}
        if not known or len(given) < len(pairs):
            raise ValueError(f"{_DRILL_FORM}; from and steps are optional")
        delay = re.fullmatch(r"([0-9]*\.?[0-9]+) ?(us|ms|s)", given.pop("delay"))
        seconds = float(delay[1]) * {"us": 1e-6, "ms": 1e-3, "s": 1}[delay[2]] if delay else 0
        if not 0 < seconds <= _LONGEST_DELAY_S:
            raise ValueError(f"{_DRILL_FORM}; the delay is in us, ms or s, above zero, up to 3600s")
        if not all(re.fullmatch(r"[0-9]{1,15}", value) for value in given.values()):
            raise ValueError(f"{_DRILL_FORM}; rank, from and steps are whole numbers")
        steps = int(given["steps"]) if "steps" in given else None
        if steps == 0:
            raise ValueError(f"{_DRILL_FORM}; it lasts at least one step")
        return cls(int(given["rank"]), seconds, int(given.get("from", 0)), steps)

    def covers(self, step: int) -> bool:
        return 0 <= step - self.first_step < (self.steps or math.inf)


def heartbeat_s(flush_s: float) -> float:
    """A rank rewrites its status about this often, which shows that it lives."""
    return max(5 * flush_s, 1.0)


def is_set(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no")


def drill() -> Drill | None:
    text = os.environ.get(DRILL)
    return Drill.parse(text) if text else None


def hang_after_s() -> float | None:
    seconds = float(os.environ.get(HANG_AFTER) or 0)
    return seconds if 0 < seconds < math.inf else None
