"""How the ingestor of traces asks for a write to start over."""

from collections import defaultdict
from dataclasses import dataclass, field

# A window is known by its file and its place among that file's traces.
WindowKey = tuple[str, int]


@dataclass
class Corrections:
    """What only shows once every file is read, and needs them read again."""

    skipped: dict[WindowKey, str] = field(default_factory=dict)
    step_offsets: dict[WindowKey, int] = field(default_factory=lambda: defaultdict(int))
    warnings: list[str] = field(default_factory=list)
    parts: dict[WindowKey, str] = field(default_factory=dict)
    # Each is done once: numbering by the table and by time, then matching the ranks' numbers.
    steps_numbered: bool = False
    steps_aligned: bool = False


class RereadError(Exception):
    """The write must start over with these corrections."""

    def __init__(self, corrections: Corrections) -> None:
        super().__init__()
        self.corrections = corrections
