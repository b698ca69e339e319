"""Where each process's main thread stands, by `py-spy dump`, as text or as JSON.

Only frames are read. Command lines and local variables may hold secrets, so they are neither
stored nor quoted.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec

from laggard.errors import InputError
from laggard.readers.base import Family, ReadContext, Reader
from laggard.readers.files import InputFile
from laggard.readers.json_size import check_value_count
from laggard.readers.reports.report import MOST_BYTES, Report, numbered_lines
from laggard.readers.text.lines import COLOUR_CODES, head_text
from laggard.readers.traces.groups import printable
from laggard.readers.traces.rank_hint import rank_in_name
from laggard.units import counted

_LABEL = re.compile(
    r"(?: *(?P<task>\d{1,7}): ?|\[rank(?P<rank>\d{1,7})\]: ?|\[\w+,(?P<mpi>\d{1,7})\]<std\w+>: ?"
    r"|(?P<host>[A-Za-z][\w.-]{0,255}):(?: |$))?"
)
_SECTION = re.compile(r"=== Rank (\d{1,7})\b")
_PROCESS = re.compile(r"Process (\d{1,9}): ")
_VERSION = re.compile(r"Python v\d")
_THREAD = re.compile(r'Thread (\d{1,20}|0x[0-9A-Fa-f]+)(?: \([a-z+]+\))?(?:: "(.*)")?')
# A label may take one of the four spaces with it.
_FRAME = re.compile(r"(?: {3,4}|\t ?)(\S.{0,500}?) \((.{0,1000}?)(?::(\d{1,9}))?\)")
_TEXT = re.compile(r"(?m)Python v\d[^\n]*\n(?:[^\n]*\n){0,40}?[^\n]{0,300}Thread (?:\d+|0x\w+)\b")
# Launchers, and the helpers that a rank starts.
_NO_RANK = re.compile(
    r"distributed/(elastic/agent|launcher)/|deepspeed/launcher/|utils/data/_utils/worker\.py"
    r"|_inductor/compile_worker/|multiprocessing/resource_tracker\.py"
)

Frame = tuple[str, str, int | None]


@dataclass
class _Process:
    pid: int
    rank: int | None
    host: str | None = None
    # Whether each thread is known to be the main one, and its frames, innermost first.
    threads: list[tuple[bool, list[Frame]]] = field(default_factory=list)
    # Its command line, which can span lines and look like anything, has ended.
    is_open: bool = False


class _Frame(msgspec.Struct):
    name: str
    filename: str = ""
    line: Annotated[int, msgspec.Meta(ge=-1, le=2**31 - 1)] = 0


class _Thread(msgspec.Struct):
    pid: Annotated[int, msgspec.Meta(ge=0, le=2**31 - 1)]
    frames: list[_Frame]
    thread_name: str | None = None
    os_thread_id: int | None = None


def _is_json(file: InputFile) -> bool:
    text = head_text(file)
    return bool(re.match(r"\s*\[\s*\{", text)) and '"owns_gil"' in text and '"frames"' in text


def _recognises(file: InputFile) -> bool:
    return _is_json(file) or _TEXT.search(head_text(file)) is not None


def _read(file: InputFile, context: ReadContext) -> Iterator[Report]:
    rows: list[dict[str, Any]] = []
    empty = 0
    processes = _from_json(file, context) if _is_json(file) else _from_text(file, context)
    for place, process in enumerate(processes):
        threads = sorted(process.threads, key=lambda thread: not thread[0])
        frames = threads[0][1] if threads else []
        empty += not frames
        if not any(_NO_RANK.search(path) for _, path, _ in frames):
            own = {"place": place, "named_rank": process.rank, "pid": process.pid}
            own_host = {"host": process.host or context.options.host}
            rows += (
                own | own_host | {"depth": depth, "function": name, "file": path, "line": line}
                for depth, (name, path, line) in enumerate(frames)
            )
    if empty:
        context.warn(file, f"no stack is given for {empty:,} of its processes; is it cut off?")
    if not rows:
        raise InputError(
            file.name, "it holds no rank's stack; dump the training processes themselves"
        )
    yield Report("stack_dumps", rows)


def _from_text(file: InputFile, context: ReadContext) -> list[_Process]:
    processes: list[_Process] = []
    # Under a launcher, the lines of several processes mix.
    current: dict[str, _Process] = {}
    section, damaged = rank_in_name(file), []
    for number, line in numbered_lines(file, context):
        line = re.sub(COLOUR_CODES, "", line)
        label = _LABEL.match(line)
        assert label
        source, text = label[0].strip(), line[label.end() :].rstrip()
        process = current.get(source)
        if heading := _SECTION.match(text):
            section = int(heading[1])
        elif start := _PROCESS.match(text + " "):
            told = label["task"] or label["rank"] or label["mpi"]
            current[source] = _Process(int(start[1]), int(told) if told else section, label["host"])
            processes.append(current[source])
        elif process is None or not process.is_open:
            if process and _VERSION.match(text):
                process.is_open = True
        elif thread := _THREAD.fullmatch(text):
            process.threads.append((thread[2] == "MainThread" or thread[1] == str(process.pid), []))
        elif process.threads and (frame := _FRAME.fullmatch(text)):
            process.threads[-1][1].append((frame[1], frame[2], int(frame[3] or 0) or None))
        elif process.threads and re.match(r" {3,4}\S", text):
            damaged.append(number)
    if damaged:
        context.warn(
            file, f"{counted(len(damaged), 'frame')} skipped: garbled (first at line {damaged[0]})"
        )
    return processes


def _from_json(file: InputFile, context: ReadContext) -> list[_Process]:
    content = file.read_json_text()
    if len(content) > MOST_BYTES:
        raise InputError(file.name, f"is over the limit of {MOST_BYTES >> 20} MiB for this format")
    check_value_count(file.name, content)
    text, decoder = bytes(content).decode(errors="replace"), json.JSONDecoder()
    processes: list[_Process] = []
    position = 0
    while opening := re.compile(r"\S").search(text, position):
        try:
            value, position = decoder.raw_decode(text, opening.start())
            threads = msgspec.convert(value, list[_Thread])
        except (ValueError, RecursionError, msgspec.MsgspecError):
            cause = f"py-spy's JSON is damaged or cut off after character {opening.start():,}"
            if not processes:
                raise InputError(file.name, cause) from None
            context.warn(file, f"{cause}; read the {counted(len(processes), 'dump')} before that")
            break
        dump: dict[int, _Process] = {}
        # JSON lists threads in the reverse of the text's order.
        for thread in reversed(threads):
            is_main = thread.thread_name == "MainThread" or thread.os_thread_id == thread.pid
            frames = [
                (printable(f.name[:500]), printable(f.filename[:1000]), max(f.line, 0) or None)
                for f in thread.frames
            ]
            process = dump.setdefault(thread.pid, _Process(thread.pid, rank_in_name(file)))
            process.threads.append((is_main, frames))
        processes += dump.values()
    return processes


READER = Reader("py-spy dump", Family.REPORT, _recognises, _read)
