"""The errors for a data file that is damaged or gone."""

from laggard.errors import LakeError
from laggard.lake import layout, manifest
from laggard.lake.manifest import DamagedError, DataFile
from laggard.lake.stores.base import Store


def damaged(store: Store, file: DataFile, cause: object) -> LakeError:
    reason = " ".join(str(cause).split())
    error = DamagedError(
        f"{store.url(file.key)}: damaged Parquet file ({reason}); "
        "`laggard lake repair` sets it aside and says what to ingest again"
    )
    error.file = file
    return error


def vanished(store: Store, file: DataFile) -> LakeError:
    listed = manifest.load(store, layout.scope_of(file.key))[0].files
    if any(each.key == file.key for each in listed):
        return damaged(store, file, "missing")
    return LakeError(f"{store.url(file.key)} was removed while in use; run the command again")
