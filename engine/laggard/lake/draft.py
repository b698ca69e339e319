"""A change to a job's recordings, which can be read before it is committed."""

import shutil
import uuid
from pathlib import Path

import msgspec

from laggard.lake import layout
from laggard.lake.info import Source
from laggard.lake.job import JobLake, StoredJob
from laggard.lake.job_writer import JobWriter
from laggard.lake.manifest import DataFile, Manifest, Part, ViewFile, local_content
from laggard.lake.run import CONCLUSIONS, Run
from laggard.lake.selection import HISTORY_TABLES, Selection
from laggard.lake.tables.job import OWN, SHARED

_OF_THE_WHOLE_JOB = ("jobs", "findings")


class Draft:
    """Each part is written as if it were a job of its own. `finish` then puts them together."""

    def __init__(self, lake: JobLake, writer: JobWriter) -> None:
        self.id = writer.id
        self._lake, self._writer = lake, writer
        self._base = writer.base
        self._open: dict[str, tuple[str, JobWriter]] = {}
        self.parts: dict[str, Part] = dict(self._base.parts)
        self._files = [
            ViewFile.of(file, file.table.removeprefix(OWN))
            for file in self._base.files
            if file.table not in _OF_THE_WHOLE_JOB
        ]
        if self._base.info and not self.parts:
            self._give_the_job_a_part()

    def writer(self, key: str, kind: str) -> JobWriter:
        """The writer of one part, or with an empty key, of the tables composed from them all."""
        if key not in self._open:
            part = self.parts.get(key)
            listing = Manifest(
                revision=self._base.revision,
                info=part.info if part else None,
                files=tuple(file for file in self._files if file.part == key),
                notes=part.notes if part else {},
                expired=self._base.expired,
            )
            folder = self._writer.scratch / uuid.uuid4().hex
            folder.mkdir()
            previous = StoredJob(self._lake, self.id, listing) if part else None
            self._open[key] = kind, JobWriter(self.id, listing, folder, previous)
        return self._open[key][1]

    def amend(self, amended: list[Source]) -> None:
        """Replaces the job's records of the sources with those digests."""
        by_digest = {source.digest: source for source in amended}
        self._writer.sources = [by_digest.get(each.digest, each) for each in self._writer.sources]

    def remove(self, key: str) -> None:
        if key in self._open:
            self._open.pop(key)[1].close()
        self.parts.pop(key, None)
        self._files = [file for file in self._files if file.part != key]

    def run(self) -> Run:
        """The job as it now stands. This ends the writers that were handed out."""
        for key, (kind, writer) in list(self._open.items()):
            files, staged = writer.final_files()
            self._files = [file for file in self._files if file.part != key] + [
                ViewFile.of(file, file.table, part=key, local=str(staged[file.key]))
                if file.key in staged
                else ViewFile.of(file, file.table)
                for file in files
            ]
            if key:
                assert writer.info is not None
                before = self.parts[key].attempts if key in self.parts else ()
                self.parts[key] = Part(kind, writer.plain_info(), writer.notes, before)
            self._open.pop(key)[1].close()
        listing = msgspec.structs.replace(
            self._base, files=tuple(self._files), parts=dict(self.parts)
        )
        return Run(self._lake, layout.job_scope(self.id), listing)

    def finish(self) -> None:
        """Stores each part's files in the public tables, or in `own_` tables if not shown."""
        run = self.run()
        whole = Selection(run)
        shown = {table: whole.providers(table) for table in SHARED}
        # These are composed from the parts, so no part's own rows are shown.
        for table in ("ranks", "attempts", *(HISTORY_TABLES if len(whole.history) > 1 else ())):
            shown[table] = []
        files, staged = [], {}
        for view in self._files:
            hidden = view.part and view.part not in shown.get(view.table, [view.part])
            table = OWN + view.table if hidden else view.table
            fields = {name: getattr(view, name) for name in DataFile.__struct_fields__}
            path = local_content(view)
            if not view.key.startswith(f"{table}/"):
                fields["key"] = f"{table}/{view.partition}/{uuid.uuid4().hex}.parquet"
                path = path or str(self._copy(run, view))
            files.append(DataFile(**fields))
            if isinstance(path, str):
                staged[fields["key"]] = Path(path)
        kept = [file for file in self._base.files if file.table in _OF_THE_WHOLE_JOB]
        self._writer.replace_files([*kept, *files], staged, self.parts)

    def close(self) -> None:
        for _, writer in self._open.values():
            writer.close()

    def _copy(self, run: Run, file: DataFile) -> Path:
        path, job = self._writer.scratch / f"{uuid.uuid4().hex}.part", run.over([file])
        with job.reading(file), job.source(file) as source, path.open("wb") as copy:
            shutil.copyfileobj(source, copy)
        return path

    def _give_the_job_a_part(self) -> None:
        """For a job in the first format, whose one recording is in the public tables."""
        run = Run(self._lake, layout.job_scope(self.id), self._base)
        [part] = run.parts.values()
        self.parts[part.kind] = msgspec.structs.replace(part, attempts=run.attempts_of(""))
        self._files = [ViewFile.of(file, file.table, part=part.kind) for file in self._files]
        self._writer.notes = {n: v for n, v in self._writer.notes.items() if n in CONCLUSIONS}
