"""Step tables as Parquet."""

from collections.abc import Iterator
from contextlib import contextmanager

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from laggard.errors import InputError, UsageError
from laggard.readers.base import Family, ReadContext, Reader, ReadOptions
from laggard.readers.files import InputFile
from laggard.readers.parquet import open_parquet, parquet_batches
from laggard.readers.tables.given_columns import names_by_key
from laggard.readers.tables.step_columns import StepRows, field_of, is_step_header
from laggard.readers.text.delimited import LINE
from laggard.readers.text.problems import Problems


@contextmanager
def _opened(file: InputFile) -> Iterator[pa.NativeFile]:
    try:
        with open_parquet(file) as source:
            yield source
    except UsageError:
        raise
    except (OSError, ValueError, pa.ArrowException, pl.exceptions.PolarsError) as error:
        reason = " ".join(str(error).split())[:200]
        raise InputError(file.name, f"damaged or unfinished Parquet file ({reason})") from None


def is_step_table(file: InputFile, options: ReadOptions | None = None) -> bool:
    if not file.head.startswith(b"PAR1"):
        return False
    # A damaged file raises here, which tells the user more than "no known format" would.
    with _opened(file) as source:
        return is_step_header(
            names_by_key(pq.read_schema(source).names, options or ReadOptions()).values()
        )


def _read(file: InputFile, context: ReadContext) -> Iterator[pl.DataFrame]:
    with Problems(file, context, "row") as problems:
        steps = StepRows(problems)
        for cells in _batches(file, steps, context.options):
            yield steps.convert(cells).drop(LINE)


def _batches(file: InputFile, steps: StepRows, options: ReadOptions) -> Iterator[pl.DataFrame]:
    with _opened(file) as source:
        names = names_by_key(pq.read_schema(source).names, options)
        steps.note_near_misses(names.values())
        wanted, row = {key: name for key, name in names.items() if field_of(name)}, 1
        for batch in parquet_batches(file, source, list(wanted)):
            cells = pl.DataFrame(batch).rename(wanted)
            text = pl.col(pl.Categorical, pl.Binary).cast(pl.String)
            yield cells.with_columns(text, pl.int_range(row, row + cells.height).alias(LINE))
            row += cells.height


READER = Reader("step table (Parquet)", Family.STEP_TABLE, is_step_table, _read)
