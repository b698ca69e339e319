"""What the ingestor of a reader family is handed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from laggard.lake.info import Source
from laggard.readers.base import Reader, ReadOptions
from laggard.readers.files import InputFile


@dataclass(frozen=True)
class Piece:
    """A copy of the lines that a table has gained, below its header."""

    file: InputFile
    header: bytes
    ends_a_line: bool
    # Whether it starts with the whole of a line that was half written at the last look.
    finishes_a_line: bool


@dataclass(frozen=True)
class Input:
    """A recognised file."""

    file: InputFile
    reader: Reader
    source: Source
    # The file's stamp before it was digested. If that changes, what was read is not known.
    stamp: str = ""
    # The earlier states of it that the job holds, and if it may be read alone, what is new.
    extends: tuple[Source, ...] = ()
    piece: Piece | None = None

    @property
    def kind(self) -> str:
        """The kind of recording that it is part of."""
        return "training_log" if self.reader.whole_job else self.reader.family.value


@dataclass(frozen=True)
class Placement:
    host: str
    gpu: int | None = None


class Mapper(Protocol):
    """Applies a picklable function to items in parallel, yielding results in order."""

    def __call__(
        self, function: Callable[[Any], Any], items: Iterable[Any], /
    ) -> Iterator[Any]: ...


@dataclass(frozen=True)
class Request:
    """Files to ingest. An ingestor is handed those of its kind that the lake does not hold yet."""

    inputs: list[Input]
    options: ReadOptions = field(default_factory=ReadOptions)
    # From --hosts, by rank; it overrides the input.
    hosts: Mapping[int, Placement] = field(default_factory=dict)
    map: Mapper = map
    # Sources of the job that are no longer in its folder.
    gone: Sequence[Source] = ()
    # Call with the size of each file once it is read, to move the progress bar.
    advance: Callable[[int], None] = lambda size: None
