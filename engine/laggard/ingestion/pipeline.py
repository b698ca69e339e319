"""Commits discovered input to the lake, once."""

import hashlib
import importlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace

import msgspec

from laggard.errors import InputError, LakeError
from laggard.ingestion import restoring
from laggard.ingestion.composition import compose
from laggard.ingestion.corrections import Corrections, RereadError
from laggard.ingestion.growth import stamp_of
from laggard.ingestion.memory import release_freed_memory
from laggard.ingestion.request import Input, Placement, Request
from laggard.ingestion.told_hosts import placements_frame
from laggard.lake import JobWriter, Lake, Writer
from laggard.lake.draft import Draft
from laggard.lake.manifest import DamagedError
from laggard.lake.run import kind_order

Progress = Callable[[int, int], None]


class ChangedError(InputError):
    """A file changed between its digest and the end of its reading, so nothing was committed."""


def ingest_job(
    lake: Lake, job: str, request: Request, warnings: list[str], progress: Progress | None
) -> int:
    """Adds the inputs that the job does not hold yet, and returns how many those were."""
    given = [source for item in request.inputs for source in item.extends or (item.source,)]
    # Looking for damage reads the whole job, which is too much for each look at a live one.
    if any(item.piece for item in request.inputs):
        with suppress(DamagedError):
            return _write_job(lake, job, request, warnings, progress, None)
    replacing = restoring.revision_to_replace(lake, job, given)
    if replacing is None and _holds_it_all(lake, job, request):
        return 0
    return _write_job(lake, job, request, warnings, progress, replacing)


def _holds_it_all(lake: Lake, job: str, request: Request) -> bool:
    """Decided without a lock, so that someone who may only read the lake can name their input."""
    if not lake.has_job(job):
        return False
    stored = lake.job(job)
    if {item.source.digest for item in request.inputs} - {each.digest for each in stored.sources}:
        return False
    if not request.hosts:
        return True
    ranks = stored.read("ranks", ["rank", "host", "gpu"])
    return ranks.update(placements_frame(request.hosts), on="rank").equals(ranks)


def _write_job(
    lake: Lake,
    job: str,
    request: Request,
    warnings: list[str],
    progress: Progress | None,
    replacing: str | None,
) -> int:
    corrections = Corrections()
    while True:
        try:
            with (
                lake.write(job, replacing=replacing) as writer,
                closing(Draft(lake, writer)) as draft,
            ):
                new = _only_new(request, writer, progress)
                if new.inputs or request.hosts:
                    with _unchanged(new.inputs):
                        _ingest_recordings(new, draft, corrections, warnings)
                    writer.info = compose(draft, request.hosts, _names(request, writer))
            break
        except RereadError as again:
            corrections = again.corrections
    if not all(item.piece for item in new.inputs):
        release_freed_memory()
    return len(new.inputs)


@contextmanager
def _unchanged(inputs: list[Input]) -> Iterator[None]:
    """A file that changes under a reader can make it fail in any way, or miss rows in silence."""

    def check() -> None:
        for item in inputs:
            if not item.piece and item.stamp != stamp_of(item.file.path):
                cause = "it keeps changing while it is read; try again once it is written"
                raise ChangedError(item.file.name, cause) from None

    try:
        yield
    except Exception:
        check()
        raise
    check()


def ingest_telemetry(
    lake: Lake, job: str | None, request: Request, progress: Progress | None
) -> tuple[int, list[str]]:
    """Returns how many inputs were new, and the warnings about them."""
    stored = lake.job(job) if job is not None and lake.has_job(job) else None
    # Another job or other options read the same file as other rows.
    reading = hashlib.sha256(repr((job, request.options)).encode(errors="replace")).hexdigest()[:8]
    inputs = [
        replace(item, source=replace(item.source, digest=f"{item.source.digest}-{reading}"))
        for item in request.inputs
    ]

    def add(writer: Writer) -> tuple[int, list[str]]:
        new = _only_new(replace(request, inputs=inputs), writer, progress)
        if not new.inputs:
            return 0, []
        with _unchanged(new.inputs):
            return len(new.inputs), _ingestor("telemetry")(new, writer, job, stored)

    try:
        return restoring.write_cluster(lake, add, [item.source for item in inputs])
    except LakeError:
        # A lake that cannot be written to is no obstacle if it holds them all.
        if {item.source.digest for item in inputs} <= {s.digest for s in lake.cluster().sources}:
            return 0, []
        raise


def place_ranks(lake: Lake, job: str, hosts: Mapping[int, Placement]) -> None:
    """Records what --hosts says about a stored job's ranks."""
    ingest_job(lake, job, Request([], hosts=hosts), [], None)


def _ingest_recordings(
    request: Request, draft: Draft, corrections: Corrections, warnings: list[str]
) -> None:
    before = dict(draft.parts)
    for key, part in before.items():
        current = _still_true(part.info.warnings, request.inputs)
        draft.parts[key] = msgspec.structs.replace(part, info=replace(part.info, warnings=current))
    kinds = {item.kind for item in request.inputs}
    if "step_table" in kinds and any(part.kind == "trace" for part in before.values()):
        kinds.add("trace")
    # The table comes first, because a profile takes its step numbers from it.
    for kind in sorted(kinds, key=lambda kind: (kind_order(kind), kind)):
        own = replace(request, inputs=[item for item in request.inputs if item.kind == kind])
        if kind == "trace":
            _ingestor("trace")(own, draft, corrections)
        elif (family := own.inputs[0].reader.family) == "step_table":
            _ingestor(family)(own, draft)
        else:
            _ingestor(family)(own, draft.writer(kind, kind))
    for key, part in draft.run().parts.items():
        if part != before.get(key):
            told = tuple(dict.fromkeys((*part.info.warnings, *warnings)))
            info = replace(part.info, warnings=told, ingested_ns=time.time_ns())
            draft.parts[key] = msgspec.structs.replace(part, info=info)


def _still_true(warnings: tuple[str, ...], inputs: list[Input]) -> tuple[str, ...]:
    """Without those about an earlier state of a file: that it was empty, or cut short."""
    again = tuple(f"{item.file.name}: " for item in inputs if not item.piece)
    resumed = tuple(item.file.name for item in inputs if item.piece and item.piece.finishes_a_line)
    return tuple(
        text
        for text in warnings
        if not (text.startswith(again) or (text.startswith(resumed) and " 1 line skipped" in text))
    )


def _names(request: Request, writer: JobWriter) -> dict[str, str]:
    """For each kind of recording, what to call it in a message."""
    held = writer.previous.recordings if writer.previous else ()
    names = {kind: f"the {kind.replace('_', ' ')} in job {writer.id}" for kind in held}
    return names | {item.kind: item.file.name for item in reversed(request.inputs)}


def _only_new(request: Request, writer: Writer, progress: Progress | None) -> Request:
    held = {source.digest for source in writer.sources}
    inputs = []
    for item in request.inputs:
        if item.source.digest in held:
            continue
        if item.piece and item.extends[0].digest not in held:
            # Another ingest got there first, or the job is being made afresh.
            item = replace(item, piece=None)
        held.add(item.source.digest)
        inputs.append(item)
    outgrown = {source.digest for item in inputs for source in item.extends}
    gone = {source.digest for source in request.gone}
    writer.sources = [
        replace(source, gone=True) if source.digest in gone else source
        for source in writer.sources
        if source.digest not in outgrown
    ] + [item.source for item in inputs]
    total, done = sum(item.source.size for item in inputs), 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        if progress:
            progress(done, total)

    if inputs:
        advance(0)
    return replace(request, inputs=inputs, advance=advance)


def _ingestor(family: str) -> Callable[..., list[str]]:
    """Each family has a module of its name, loaded only when it is needed."""
    module = importlib.import_module(f"laggard.ingestion.{family}")
    ingest: Callable[..., list[str]] = module.ingest
    return ingest
