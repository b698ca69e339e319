"""Packs the recorder into one zip file that any Python can import from PYTHONPATH."""

import io
import zipfile
from pathlib import Path

from laggard import recorder
from laggard.recorder import settings
from laggard.recorder.files import write_whole


def write_bundle(path: Path) -> None:
    """Leaves an equal file alone, since ranks that other nodes started may be reading it."""
    content = _bundle()
    if not (path.is_file() and path.read_bytes() == content):
        write_whole(path, content)


def _bundle() -> bytes:
    source = Path(recorder.__file__).parent
    files = {f"{settings.CARRIED_PACKAGE}/{p.relative_to(source)}": p for p in source.rglob("*.py")}
    contents = {name: path.read_bytes() for name, path in files.items()}
    contents["sitecustomize.py"] = contents.pop(f"{settings.CARRIED_PACKAGE}/boot.py")
    # Every Python process of the job imports the package, so it must load nothing.
    contents[f"{settings.CARRIED_PACKAGE}/__init__.py"] = b""
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name in sorted(contents):
            # Without dates, the same code gives the same bytes.
            archive.writestr(zipfile.ZipInfo(name), contents[name])
    return packed.getvalue()
