"""The library of named queries."""

from collections.abc import Mapping

import polars as pl

from laggard import queries
from laggard.api.sql import lake_to_read
from laggard.api.targets import Location
from laggard.lake import Lake
from laggard.lake.sqltext import literal


def query(
    name: str, params: Mapping[str, object] | None = None, *, lake: Lake | Location | None = None
) -> pl.DataFrame:
    """Runs a named query. `job` may be left out while the lake holds just one."""
    found = queries.find(name)
    opened = lake_to_read(lake)
    return opened.query(name, **_with_only_job(found, params or {}, opened))


def query_text(
    name: str, params: Mapping[str, object] | None = None, *, lake: Lake | Location | None = None
) -> str:
    """The query's documentation and SQL, with the values that are known written in."""
    found = queries.find(name)
    return found.text(_with_only_job(found, params or {}, Lake.at(lake)), literal)


def query_list() -> pl.DataFrame:
    """Every named query, the question it answers and its parameters; optional ones in brackets."""
    rows = [
        {
            "name": found.name,
            "question": found.question,
            "parameters": " ".join(
                p.name if p.required else f"[{p.name}]" for p in found.parameters
            ),
        }
        for found in map(queries.find, queries.names())
    ]
    return pl.DataFrame(rows)


def _with_only_job(
    found: queries.Query, params: Mapping[str, object], lake: Lake
) -> Mapping[str, object]:
    needs_job = any(p.name == "job" and p.required for p in found.parameters)
    if needs_job and params.get("job") is None and len(ids := lake.job_ids()) == 1:
        return {**params, "job": ids[0]}
    return params
