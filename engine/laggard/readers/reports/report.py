"""What the readers of reports share."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.text.lines import text_blocks

# A report on 100,000 GPUs is smaller. These formats are parsed line by line in Python.
MOST_BYTES = 64 * 2**20
MOST_ROWS = 10**6


class Report(NamedTuple):
    """Rows for one table of the lake. Columns that a row leaves out are null."""

    table: str
    rows: list[dict[str, Any]]


def numbered_lines(file: InputFile, context: ReadContext) -> Iterator[tuple[int, str]]:
    """Every line, with its indentation."""
    size = count = 0
    for block in text_blocks(file, context):
        size, count = size + len(block.data), count + block.data.count(b"\n")
        if size > MOST_BYTES or count > MOST_ROWS:
            cause = f"is over the limit of {MOST_BYTES >> 20} MiB and {MOST_ROWS:,} lines"
            raise InputError(file.name, f"{cause} for this format")
        yield from enumerate(block.data.decode().split("\n")[:-1], block.first_line)
