"""The errors for a data file that is damaged or gone."""

from laggard.errors import LakeError
from laggard.lake import layout, manifest
from laggard.lake.manifest import DamagedError, DataFile
from laggard.lake.stores.base import Store


def damaged(store: Store, file: DataFile, cause: object) -> LakeError:
    job = layout.job_of(file.partition)
    remedy = "" if job is None else f"; `laggard lake remove` job {job!r} and ingest it again"
    reason = " ".join(str(cause).split())
    return DamagedError(f"{store.url(file.key)}: damaged Parquet file ({reason}){remedy}")


def vanished(store: Store, file: DataFile) -> LakeError:
    listed = manifest.load(store, layout.scope_of(file.key))[0].files
    if any(each.key == file.key for each in listed):
        return damaged(store, file, "missing")
    return LakeError(f"{store.url(file.key)} was removed while in use; run the command again")
