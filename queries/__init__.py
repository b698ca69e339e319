"""The library of named queries: one file of plain DuckDB SQL each, which documents itself.

    -- The question that it answers, on one line.
    --
    -- How it works and what it needs, in as many lines as it takes.
    --
    -- param job VARCHAR: a required parameter, used as $job
    -- param top INTEGER = 10: one with a default, which may be NULL
    -- column rank: every column of the result, in order
    SELECT ...

A parameter's type is VARCHAR, INTEGER, BIGINT or DOUBLE. If `job` is given, the views hold that
job alone, and an unknown job is an error.
"""

if __name__ != "laggard.queries":
    raise ImportError("import this package as laggard.queries")

from laggard.queries.library import Parameter, Query, find, names

__all__ = ["Parameter", "Query", "find", "names"]
