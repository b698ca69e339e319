"""The events of a Chrome-format JSON file, as columns."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from laggard.errors import InputError
from laggard.kernels.parsing import event_scan, interning
from laggard.kernels.primitives.pair_numbering import distinct_pairs
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.json_size import check_value_count
from laggard.readers.traces.event_stream import EventStream, Field

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]

ABSENT = event_scan.ABSENT
_HEADER_KEY = re.compile(
    r'"(distributedInfo|deviceProperties|baseTimeNanoseconds|host_name)"\s*:\s*'
)
_DECODER = json.JSONDecoder(strict=False)


@dataclass(frozen=True)
class Events:
    """Events share signatures: rows of `fields`, which hold small numbers or codes for `texts`."""

    signature: NDArray[np.int32]
    # NO_TIME where the file has no number.
    start_ns: Integers
    duration_ns: Integers
    correlation: Integers
    fields: NDArray[np.int32]
    # A negative field f stands for `texts[~f]`; the first text is empty, for an absent field.
    texts: list[str]

    def text(self, code: int) -> str:
        return self.texts[~code] if code < 0 else str(code)

    def distinct_texts(self, codes: NDArray[np.int32]) -> tuple[list[str], NDArray[np.int32]]:
        """The texts that occur, and the place of each code among them."""
        distinct, index = distinct_pairs(codes, codes)
        return [self.text(code) for code, _ in distinct], index

    def apply(self, function: Callable[[str], int], codes: NDArray[np.int32]) -> Integers:
        """`function` of the text of each code, called once for each distinct one."""
        texts, index = self.distinct_texts(codes)
        return np.array([function(text) for text in texts], np.int64).take(index)

    def numbers(self, codes: NDArray[np.int32]) -> Integers:
        """The codes as whole numbers, quoted or not; -1 for anything else."""
        values = np.maximum(codes, ABSENT).astype(np.int64)
        written = codes < ABSENT
        if written.any():
            values[written] = self.apply(whole_number, codes[written])
        return values

    def has_phase(self, phases: str) -> Mask:
        """For each signature, whether its phase is one of these letters."""
        chosen = np.zeros(len(self.fields), np.bool_)
        for phase in set(phases).intersection(self.texts):
            chosen |= self.fields[:, Field.PHASE] == ~self.texts.index(phase)
        return chosen

    def take(self, rows: Integers | Mask) -> "Events":
        """Some events, with only the signatures that they use."""
        signature = self.signature[rows]
        used = np.zeros(len(self.fields), np.bool_)
        used[signature] = True
        return replace(
            self,
            signature=(np.cumsum(used, dtype=np.int32) - 1)[signature],
            start_ns=self.start_ns[rows],
            duration_ns=self.duration_ns[rows],
            correlation=self.correlation[rows],
            fields=self.fields.T.compress(used, axis=1).T,
        )


def whole_number(text: str) -> int:
    text = text.removesuffix(".0")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else -1


def read_events(file: InputFile, context: ReadContext) -> tuple[Events, dict[str, Any], bool]:
    """Spans, instants and metadata; the header; and whether the file is cut off."""
    stream = EventStream(file)
    stream.run()
    header, truncated = _read_header(stream, context)
    if truncated:
        context.warn(file, "the file is cut off; the events before the cut were kept")
    # Different spellings of one text, such as escaped and not, get one code.
    index = {"": 0}
    codes = [index.setdefault(_decode(t), len(index)) for t in interning.strings_of(stream.tokens)]
    fields = np.array(interning.rows_of(stream.signatures, len(Field)), order="F")
    if len(index) <= len(codes):
        written = fields < ABSENT
        fields[written] = ~np.array([0, *codes], np.int32)[~fields[written]]
    signature, start, duration, correlation = stream.columns
    return Events(signature, start, duration, correlation, fields, list(index)), header, truncated


@lru_cache(maxsize=2**15)
def _decode(token: bytes) -> str:
    text = token.decode(errors="replace")
    if not text.startswith('"'):
        return "" if text == "null" else "".join(text.split())
    if "\\" not in text:
        return text[1:-1]
    try:
        # An escape can spell half a surrogate pair, which no output format accepts.
        return str(_DECODER.decode(text)).encode(errors="replace").decode()
    except ValueError:
        return text[1:-1]


def _read_header(stream: EventStream, context: ReadContext) -> tuple[dict[str, Any], bool]:
    check_value_count(stream.file.name, stream.before + stream.after)
    before, after = (part.decode(errors="replace") for part in (stream.before, stream.after))
    is_bare_list = before.strip() == "["
    # The first sign shows a list closed by damage; the second, files joined end to end.
    if re.match(r"\s*(,\s*)?[{\[\]]|\s*}\s*[,{\]]", after) or '"ph"' in after:
        raise InputError(
            stream.file.name,
            "more follows the list of events: the file is damaged, or holds two traces",
        )
    if is_bare_list:
        # The format lets a bare list stay open, but it cannot be told from one cut between events.
        return {}, not stream.complete
    text = f"{before}]{after}"
    try:
        header = _DECODER.decode(text)
        return (header if isinstance(header, dict) else {}), False
    except (ValueError, RecursionError):
        truncated = not after.rstrip().endswith("}")
    if not truncated:
        context.warn(stream.file, "the header is not valid JSON; rank and clock may be missing")
    return _salvage_header(text), truncated


def _salvage_header(text: str) -> dict[str, Any]:
    header = {}
    for match in islice(_HEADER_KEY.finditer(text), 16):
        with suppress(ValueError, RecursionError):
            value, end = _DECODER.raw_decode(text, match.end())
            # A number at the very end may have lost digits.
            if end < len(text):
                header[match[1]] = value
    return header
