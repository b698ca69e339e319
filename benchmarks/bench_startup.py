"""How long a short command takes, beside importing the libraries that it stands on."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Process, Race, Setting, benchmark

_EXAMPLE = Path(__file__).parents[1] / "data" / "gloo-slow-rank"
# An installed package has its bytecode cached.
_ENV = {"PYTHONDONTWRITEBYTECODE": ""}


@benchmark
def warm(setting: Setting) -> Iterator[Race]:
    lake = setting.scratch / "lake"
    diagnose = ("diagnose", _EXAMPLE, "--lake", lake, "--format", "json")
    imports = {"importing Polars, DuckDB and Numba": Process.python("import polars, duckdb, numba")}

    def names_rank_2(ours: str, _: str) -> None:
        assert json.loads(ours)["findings"][0]["ranks"] == [2]

    def empty_lake() -> None:
        shutil.rmtree(lake, ignore_errors=True)

    Process.laggard(*diagnose, env=_ENV).run()
    for name, before in (("into an empty lake", empty_lake), ("again", None)):
        ours = Process.laggard(*diagnose, env=_ENV, before=before)
        yield Race(f"diagnose the example {name}", ours, imports, names_rank_2, target=0.5)
