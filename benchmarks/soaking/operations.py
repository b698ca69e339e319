"""What the soak interrupts. To add an operation, add an entry to OPERATIONS."""

import random
import shutil
from dataclasses import dataclass
from pathlib import Path

WRITERS, PIECE_STEPS, PIECE_RANKS = 8, 50, 4
_EXAMPLE = Path(__file__).parents[2] / "data" / "gloo-slow-rank"


@dataclass(frozen=True)
class Operation:
    """Command lines without the program's name or --lake. {inputs} is `write_inputs`' folder."""

    line: str
    # Run once, uninterrupted, to make the lake that the operation starts from.
    before: tuple[str, ...] = ()

    def command(self, inputs: Path, lake: Path) -> list[str]:
        return _arguments(self.line, inputs, lake)

    def setup(self, inputs: Path, lake: Path) -> list[list[str]]:
        return [_arguments(line, inputs, lake) for line in self.before]


def pieces(job: str, count: int) -> tuple[str, ...]:
    return tuple(f"ingest {{inputs}}/piece-{index}.csv --job {job}" for index in range(count))


_INGEST_TRACES = "ingest {inputs}/traces --job traced"
OPERATIONS = {
    "ingest": Operation(_INGEST_TRACES),
    "append": Operation("ingest {inputs}/piece-2.csv --job a", before=pieces("a", 2)),
    "compact": Operation("lake compact", before=pieces("a", 3) + pieces("b", 2)),
    "diagnose": Operation("diagnose traced", before=(_INGEST_TRACES,)),
    "expire": Operation("lake expire --older-than 1ms", before=(_INGEST_TRACES,)),
    "fleet": Operation("fleet --since all", before=(_INGEST_TRACES, *pieces("a", 1))),
}


def write_inputs(folder: Path) -> None:
    shutil.copytree(_EXAMPLE, folder / "traces")
    chance, ranks = random.Random(0), range(PIECE_RANKS)
    for index in range(WRITERS):
        steps = range(PIECE_STEPS * index, PIECE_STEPS * (index + 1))
        rows = [f"{s},{r},{chance.uniform(1, 1.1):.4f},gpu-{r}" for s in steps for r in ranks]
        (folder / f"piece-{index}.csv").write_text(
            "\n".join(["step,rank,step_time,host", *rows, ""])
        )


def _arguments(line: str, inputs: Path, lake: Path) -> list[str]:
    return [*(word.format(inputs=inputs) for word in line.split()), "--lake", str(lake)]
