"""Commits discovered input to the lake, once."""

import hashlib
import importlib
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

import polars as pl

from laggard.errors import InputError
from laggard.ingestion import restoring
from laggard.ingestion.memory import release_freed_memory
from laggard.ingestion.request import Input, Placement, Request
from laggard.ingestion.trace.windows import RereadError
from laggard.lake import JobWriter, Lake, Writer

Progress = Callable[[int, int], None]


def ingest_job(
    lake: Lake, job: str, request: Request, warnings: list[str], progress: Progress | None
) -> int:
    """Adds the inputs that the job does not hold yet, and returns how many those were."""
    extra: tuple[object, ...] = ()
    replacing = restoring.revision_to_replace(lake, job, [item.source for item in request.inputs])
    while True:
        try:
            with lake.write(job, replacing=replacing) as writer:
                new = _only_new(request, writer, progress)
                if new.inputs:
                    _check_family(writer, new.inputs[0])
                    _ingestor(new)(new, writer, *extra)
                    _stamp(writer, warnings)
            break
        except RereadError as again:
            extra = (again.corrections,)
    place_ranks(lake, job, request.hosts)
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
        return len(new.inputs), _ingestor(new)(new, writer, job, stored) if new.inputs else []

    return restoring.write_cluster(lake, add, [item.source for item in inputs])


def place_ranks(lake: Lake, job: str, hosts: Mapping[int, Placement]) -> None:
    """Records what --hosts says about a stored job's ranks."""
    if not hosts:
        return
    told = pl.DataFrame(
        [(rank, place.host, place.gpu) for rank, place in hosts.items()],
        {"rank": pl.Int32, "host": pl.String, "gpu": pl.Int32},
        orient="row",
    )
    with lake.write(job) as writer:
        ranks = (writer.previous or lake.job(job)).read("ranks")
        placed = ranks.update(told, on="rank")
        if not placed.equals(ranks):
            writer.drop("ranks")
            writer.append("ranks", placed)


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


def _ingestor(request: Request) -> Callable[..., list[str]]:
    """Each family has a module of its name, loaded only when it is needed."""
    module = importlib.import_module(f"laggard.ingestion.{request.inputs[0].reader.family}")
    ingest: Callable[..., list[str]] = module.ingest
    return ingest


def _check_family(writer: JobWriter, item: Input) -> None:
    if writer.previous and writer.previous.info.source != item.reader.family:
        raise InputError(
            item.file.name,
            f"this {item.reader.name} cannot join job {writer.id}, which came from "
            f"{writer.previous.info.source.replace('_', ' ')} input; give it another --job",
        )


def _stamp(writer: JobWriter, warnings: list[str]) -> None:
    assert writer.info is not None
    told = tuple(dict.fromkeys((*writer.info.warnings, *warnings)))
    writer.info = replace(writer.info, warnings=told, ingested_ns=time.time_ns())
