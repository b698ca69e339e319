"""What telemetry readers yield, and the spellings they share."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import polars as pl

from laggard.readers.text.secrets import without_secrets

SECOND_NS = 10**9
DAY_NS = 86_400 * SECOND_NS
# The year 2200, a little short of what 64 bits of nanoseconds can hold.
LAST_SECOND = 7_258_118_400
_MESSAGE_CHARACTERS = 500
_IS_NAMED_GPU = pl.col("gpu").is_not_null() & pl.coalesce("pci", "uuid").is_not_null()
_GPU_AND_DAY = ("host", "gpu", "pci", "uuid", "model", (pl.col("time_ns") // DAY_NS).alias("day"))
_FIRST = pl.col("time_ns").min()


@dataclass(frozen=True)
class Batch:
    """Rows for one cluster table. Columns that are left out are null.

    Rows without `time_ns` are dated at ingest, less their `age_ns` if that column is present.
    Rows without `host` get the one that the user named. Text may be `pl.Categorical`.
    """

    table: str
    rows: pl.DataFrame


def from_records(table: str, records: Sequence[dict[str, Any]]) -> Batch:
    return Batch(table, pl.DataFrame(records, infer_schema_length=None))


def gpus(rows: pl.DataFrame) -> Batch:
    """The GPUs that rows with host, gpu, pci, uuid and model describe, once a day each."""
    daily = rows.lazy().filter(_IS_NAMED_GPU).group_by(_GPU_AND_DAY).agg(_FIRST).drop("day")
    return Batch("gpus", daily.collect(engine="in-memory"))


@lru_cache(maxsize=256)
def pci_address(text: str) -> str | None:
    """DCGM's 00000000:9B:00.0 as the kernel writes it: 0000:9b:00."""
    match = re.fullmatch(r"([0-9a-f]{4,8}):([0-9a-f]{2}:[0-9a-f]{2})(?:\.\d)?", text.lower())
    return f"{int(match[1], 16):04x}:{match[2]}" if match else None


def message(text: str) -> str:
    """A source's own words, fit to store."""
    return without_secrets(text[: 8 * _MESSAGE_CHARACTERS]).strip()[:_MESSAGE_CHARACTERS]


def messages(texts: pl.Series) -> pl.Series:
    fit = {text: message(text) for text in texts.drop_nulls().unique()}
    return texts.replace(fit)
