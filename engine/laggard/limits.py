"""Bounds on input, well above real use. Past them, input is refused."""

from laggard.errors import InputError

MAX_RANK = 2**24 - 1
# Memory grows with a job's size, even if few of its ranks were recorded.
MAX_WORLD_SIZE = 2**20
# Members of all the process groups of one file, and hosts of all the host lists of one file.
MAX_LISTED = 2**23
MAX_STEP = 2**53
MAX_DURATION_NS = 30 * 86_400 * 10**9
MAX_JSON_DEPTH = 256
# One trace event or one line of text.
MAX_RECORD_BYTES = 64 * 2**20
# One row of a table, which takes far more memory once it is split into cells.
MAX_ROW_BYTES = 2**20
MAX_DMON_ROW_BYTES = 2**13
# One text value of a Parquet table, which can repeat it in every row at no cost.
MAX_PARQUET_TEXT_BYTES = 1024
# Formats that must be parsed whole, such as pickles and API replies.
MAX_DOCUMENT_BYTES = 2**30
MAX_DOCUMENT_VALUES = 2**23
# Rows that are held until their file ends, and rows of one step, which are compared together.
MAX_HELD_ROWS = 2**21
MAX_HELD_SAMPLES = 2**23
MAX_ROWS_OF_A_STEP = 2**22
MAX_MALFORMED_RECORDS = 10_000
# Lines that are skipped as unreadable, if they are also 99% of those read so far.
MAX_SKIPPED_LINES = 2**19
MAX_LAYOUT_BYTES = 2**16
# Traces compress up to about 60 times. The ratio applies once the floor is passed.
MAX_COMPRESSION_RATIO = 500
COMPRESSION_RATIO_FLOOR_BYTES = 32 * 2**20


def check_held(source: str, count: int, what: str, most: int | None = None) -> None:
    most = most or MAX_HELD_ROWS
    if count > most:
        raise InputError(source, f"holds over {most:,} {what}; split it into smaller files")


def check_world_size(source: str, world_size: int) -> None:
    if world_size > MAX_WORLD_SIZE:
        cause = f"implies a job of {world_size:,} ranks, over the limit of {MAX_WORLD_SIZE:,}"
        raise InputError(source, cause)
