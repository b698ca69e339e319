"""Spreads a map over a Dask cluster, with the same results as running it here."""

import collections
import io
import logging
import pickle
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from laggard.errors import InputError, LaggardError, UsageError
from laggard.ingestion import remote
from laggard.ingestion.request import Mapper
from laggard.readers.files import InputFile

CONNECT_TIMEOUT_S = 15
# Enough to keep every thread busy while the oldest result is awaited, and no more.
_TASKS_PER_THREAD = 2


@contextmanager
def dask_mapper(address: str) -> Iterator[Mapper]:
    """A `Mapper` on the scheduler at an address, or named in a scheduler file (`*.json`)."""
    try:
        from distributed import Client
    except ImportError:
        raise UsageError(
            "--scheduler needs an extra package: pip install 'laggard[dask]'"
        ) from None
    if not address.strip() or re.search(r"[@?]", address):
        raise UsageError("give --scheduler as tcp://HOST:PORT, with no credentials or options")
    if address.endswith(".json") and not Path(address).is_file():
        raise InputError(address, "no such scheduler file")
    where = {"scheduler_file" if address.endswith(".json") else "address": address}
    try:
        client = Client(**where, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except ValueError as error:
        raise UsageError(f"{address} is not a Dask scheduler's address ({error})") from None
    except OSError:
        raise LaggardError(f"no Dask scheduler answers at {address}") from None
    try:
        yield lambda function, items: _map(client, address, function, items)
    finally:
        client.close()


def _map(
    client: Any, address: str, function: Callable[[Any], Any], items: Iterable[Any]
) -> Iterator[Any]:
    running: collections.deque[tuple[Any, list[InputFile]]] = collections.deque()

    def oldest_result() -> Any:
        future, files = running.popleft()
        with _explained(address):
            outcome = future.result()
        result, error = _loads(outcome, files)
        if error is not None:
            raise error
        return result

    with _explained(address):
        if not client.nthreads():
            logging.getLogger("laggard").warning("waiting for a worker to join %s", address)
    for item in items:
        files: list[InputFile] = []
        task = _Task(_dumps((function, item), files), [_Shipped.of(file) for file in files])
        with _explained(address):
            running.append((client.submit(pickle.loads, pickle.dumps(task), pure=False), files))
            # Asked each time, since workers come and go.
            limit = _TASKS_PER_THREAD * max(1, sum(client.nthreads().values()))
        while len(running) >= limit:
            yield oldest_result()
    while running:
        yield oldest_result()


@contextmanager
def _explained(address: str) -> Iterator[None]:
    from distributed import KilledWorker
    from distributed.client import ClosedClientError

    try:
        yield
    except KilledWorker:
        cause = "one task killed every Dask worker that tried it; they may need more memory"
        raise LaggardError(cause) from None
    except ImportError as error:
        raise LaggardError(f"the Dask workers need this version of Laggard ({error})") from None
    except (OSError, CancelledError, ClosedClientError):
        raise LaggardError(f"lost the Dask scheduler at {address}; run the command again") from None


class _Shipped(NamedTuple):
    """An input file, as told to a worker that has its own working and temporary folders."""

    path: Path
    name: str
    size: int

    @classmethod
    def of(cls, file: InputFile) -> "_Shipped":
        try:
            return cls(file.path.absolute(), file.name, file.path.stat().st_size)
        except OSError as error:
            raise InputError(file.name, error.strerror or str(error)) from None

    def obtain(self, folder: Path) -> InputFile:
        if self.path.exists():
            return InputFile(self.path, origin=self.name)
        if not remote.is_remote(self.name):
            cause = "a Dask worker cannot see it; put input on a shared file system or on S3"
            raise InputError(self.name, cause)
        copies = remote.fetch(self.name, folder)
        if [copy.path.stat().st_size for copy in copies] != [self.size]:
            raise InputError(self.name, "it changed while being read")
        return copies[0]


class _Task:
    """Unpickling it runs it, so the scheduler sees only bytes and need not have Laggard."""

    def __init__(self, call: bytes, files: list[_Shipped]) -> None:
        self._arguments = (call, files)

    def __reduce__(self) -> tuple[Any, ...]:
        return _run, self._arguments


def _run(call: bytes, shipped: list[_Shipped]) -> bytes:
    files: list[InputFile] = []
    with tempfile.TemporaryDirectory(prefix="laggard-") as folder:
        try:
            files += [file.obtain(Path(folder)) for file in shipped]
            function, item = _loads(call, files)
            return _dumps((function(item), None), files)
        except (LaggardError, OSError) as error:
            # Returned, so that it is not mistaken for a failure of the cluster.
            return _dumps((None, error), files)


def _dumps(value: Any, files: list[InputFile]) -> bytes:
    """Pickles input files as positions in `files`, so that each side uses its own copies."""
    from cloudpickle import Pickler

    class Packer(Pickler):  # type: ignore[misc]
        def persistent_id(self, part: Any) -> int | None:
            if not isinstance(part, InputFile):
                return None
            if part not in files:
                files.append(part)
            return files.index(part)

    packed = io.BytesIO()
    Packer(packed).dump(value)
    return packed.getvalue()


def _loads(packed: bytes, files: list[InputFile]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, position: int) -> InputFile:
            return files[position]

    return Unpacker(io.BytesIO(packed)).load()
