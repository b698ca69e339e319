"""One change to a job."""

from pathlib import Path

import msgspec

from laggard.errors import LakeError
from laggard.lake import layout
from laggard.lake.info import JobInfo
from laggard.lake.job import StoredJob
from laggard.lake.manifest import DataFile, Manifest, Part
from laggard.lake.snapshot import jobs_frame
from laggard.lake.writer import Writer


class JobWriter(Writer):
    """A writer of one job's tables. A new job needs `info`, which becomes its row of `jobs`."""

    previous: StoredJob | None

    def __init__(self, job: str, base: Manifest, folder: Path, previous: StoredJob | None) -> None:
        super().__init__(layout.job_scope(job), base, folder, previous)
        self.id = job
        self.info: JobInfo | None = base.info

    def replace_files(
        self, files: list[DataFile], staged: dict[str, Path], parts: dict[str, Part]
    ) -> None:
        """Lists these files and parts in place of the job's. `staged` has the new files' paths."""
        self._files, self._staged, self._parts = files, staged, parts

    def plain_info(self) -> JobInfo:
        # The round trip turns NumPy scalars into plain ones, and rejects what could not be read.
        plain = msgspec.to_builtins(self.info, enc_hook=lambda value: value.tolist())
        return msgspec.convert(plain, JobInfo)

    def _final_info(self) -> JobInfo | None:
        if self.info is None:
            if self._adopted or self._staging.finish() or self.notes or self.sources:
                raise LakeError(f"job {self.id!r} is not in the lake, and its writer has no info")
            return None
        info = self.plain_info()
        if info != self.base.info:
            self.drop("jobs")
            self.append("jobs", jobs_frame({self.id: info}))
        return info
