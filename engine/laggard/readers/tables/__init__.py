"""Readers of op logs, step tables and training logs."""

from laggard.readers.base import Reader
from laggard.readers.tables import (
    op_log,
    step_delimited,
    step_json,
    step_parquet,
    tensorboard,
    training_log,
)

READERS: tuple[Reader, ...] = (
    op_log.READER,
    *tensorboard.READERS,
    step_parquet.READER,
    step_json.READER,
    step_delimited.READER,
    training_log.READER,
)
