"""The commands that the soak interrupts. To add one, add an entry to OPERATIONS."""

from dataclasses import dataclass
from pathlib import Path

_RELEASED_LAKE = Path(__file__).parents[2] / "tests" / "lake" / "format-1-runs"


@dataclass(frozen=True)
class Operation:
    """Command lines without the program's name or --lake. {inputs} is `write_inputs`' folder."""

    line: str
    # Run once, uninterrupted, to make the lake that the operation starts from.
    before: tuple[str, ...] = ()
    # A lake to start from, in place of an empty one.
    lake: Path | None = None
    # Folders of that lake in which one file is then damaged. Running `before` again must mend them.
    damaged: tuple[str, ...] = ()
    # Whether it takes files away at once, where other operations keep them for their readers.
    deletes: bool = False

    def command(self, inputs: Path, lake: Path) -> list[str]:
        return _arguments(self.line, inputs, lake)

    def setup(self, inputs: Path, lake: Path) -> list[list[str]]:
        return [_arguments(line, inputs, lake) for line in self.before]


def pieces(job: str, count: int) -> tuple[str, ...]:
    return tuple(f"ingest {{inputs}}/piece-{index}.csv --job {job}" for index in range(count))


_INGEST_TRACES = "ingest {inputs}/traces --job traced"
_LOOKS = tuple(f"ingest {{inputs}}/look-{look}/live" for look in range(3))
OPERATIONS = {
    "ingest": Operation(_INGEST_TRACES),
    "append": Operation("ingest {inputs}/piece-2.csv --job a", before=pieces("a", 2)),
    "compact": Operation("lake compact", before=pieces("a", 3) + pieces("b", 2)),
    "diagnose": Operation("diagnose traced", before=(_INGEST_TRACES,)),
    "expire": Operation("lake expire --older-than 1ms", before=(_INGEST_TRACES,), deletes=True),
    "fleet": Operation("fleet --since all", before=(_INGEST_TRACES, *pieces("a", 1))),
    # The table takes the profile's place in `steps`, so this commit moves rows between tables.
    "recordings": Operation(pieces("traced", 1)[0], before=(_INGEST_TRACES,)),
    "live": Operation(_LOOKS[2], before=_LOOKS[:2]),
    "format-1": Operation("ingest {inputs}/resumed.csv --job restarted", lake=_RELEASED_LAKE),
    "repair": Operation(
        "lake repair",
        before=(*pieces("a", 1), *pieces("b", 1), _INGEST_TRACES, "ingest {inputs}/telemetry.csv"),
        damaged=("steps/job=a", "events/job=traced", "telemetry"),
        deletes=True,
    ),
}


def _arguments(line: str, inputs: Path, lake: Path) -> list[str]:
    return [*(word.format(inputs=inputs) for word in line.split()), "--lake", str(lake)]
