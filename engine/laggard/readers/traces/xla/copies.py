"""JAX writes one profile up to three times. Only the fullest copy is read."""

from collections.abc import Collection
from pathlib import Path

_XPLANE, _JSON, _PERFETTO = ".xplane.pb", ".trace.json.gz", "perfetto_trace.json.gz"


def without_copies(paths: Collection[Path]) -> list[Path]:
    profiled = {path.parent for path in paths if path.name.endswith((_XPLANE, _JSON))}

    def is_copy(path: Path) -> bool:
        if path.name.endswith(_JSON):
            return path.with_name(path.name.removesuffix(_JSON) + _XPLANE) in paths
        return path.name == _PERFETTO and path.parent in profiled

    return [path for path in paths if not is_copy(path)]
