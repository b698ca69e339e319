"""How long a short command takes, beside importing its libraries, and the first time it runs."""

import json
import shutil
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Figure, Process, Race, Setting, benchmark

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


@benchmark
def first_run(setting: Setting) -> Iterator[Figure]:
    """Each run has an empty lake, and the first an empty kernel cache too."""
    lake, cache = setting.scratch / "lake", setting.scratch / "cache"
    env = _ENV | {"NUMBA_CACHE_DIR": str(cache), "LAGGARD_COMPILE": ""}
    page = ("--out", setting.scratch / "report.html")
    for command, output in setting.size(
        [("diagnose", ()), ("report", page)], quick=[("diagnose", ())]
    ):
        ours = Process.laggard(
            *(command, _EXAMPLE, "--lake", lake, *output),
            env=env,
            before=lambda: shutil.rmtree(lake, ignore_errors=True),
        )
        pairs = []
        for _ in range(setting.size(3, quick=1)):
            shutil.rmtree(cache, ignore_errors=True)
            first, second = ours.run(), ours.run()
            assert first.result == second.result
            pairs.append((first.seconds, second.seconds))
        cold_s, warm_s = map(statistics.median, zip(*pairs, strict=True))
        yield Figure(f"the first {command} of the example", cold_s, "s")
        yield Figure(f"the first {command} against the second", cold_s / warm_s, "x", at_most=4)
