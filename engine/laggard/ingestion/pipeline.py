"""Commits discovered input to the lake, once."""

import hashlib
import importlib
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace

import msgspec

from laggard.ingestion import restoring
from laggard.ingestion.composition import compose
from laggard.ingestion.memory import release_freed_memory
from laggard.ingestion.request import Placement, Request
from laggard.ingestion.trace.windows import Corrections, RereadError
from laggard.lake import JobWriter, Lake, Writer
from laggard.lake.draft import Draft
from laggard.lake.run import kind_order

Progress = Callable[[int, int], None]


def ingest_job(
    lake: Lake, job: str, request: Request, warnings: list[str], progress: Progress | None
) -> int:
    """Adds the inputs that the job does not hold yet, and returns how many those were."""
    corrections = Corrections()
    replacing = restoring.revision_to_replace(lake, job, [item.source for item in request.inputs])
    while True:
        try:
            with (
                lake.write(job, replacing=replacing) as writer,
                closing(Draft(lake, writer)) as draft,
            ):
                new = _only_new(request, writer, progress)
                if new.inputs or request.hosts:
                    _ingest_recordings(new, draft, corrections, warnings)
                    writer.info = compose(draft, request.hosts, _names(request, writer))
            break
        except RereadError as again:
            corrections = again.corrections
    if new.inputs:
        release_freed_memory()
    return len(new.inputs)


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
        return len(new.inputs), _ingestor("telemetry")(new, writer, job, stored)

    return restoring.write_cluster(lake, add, [item.source for item in inputs])


def place_ranks(lake: Lake, job: str, hosts: Mapping[int, Placement]) -> None:
    """Records what --hosts says about a stored job's ranks."""
    ingest_job(lake, job, Request([], hosts=hosts), [], None)


def _ingest_recordings(
    request: Request, draft: Draft, corrections: Corrections, warnings: list[str]
) -> None:
    before = dict(draft.parts)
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


def _names(request: Request, writer: JobWriter) -> dict[str, str]:
    """For each kind of recording, what to call it in a message."""
    held = writer.previous.recordings if writer.previous else ()
    names = {kind: f"the {kind.replace('_', ' ')} in job {writer.id}" for kind in held}
    return names | {item.kind: item.file.name for item in reversed(request.inputs)}


def _only_new(request: Request, writer: Writer, progress: Progress | None) -> Request:
    held = {source.digest for source in writer.sources}
    inputs = []
    for item in request.inputs:
        if item.source.digest not in held:
            held.add(item.source.digest)
            inputs.append(item)
    writer.sources += [item.source for item in inputs]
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
