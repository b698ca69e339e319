"""What `--columns` says about a step table: its header, or what some of its columns mean."""

from collections.abc import Callable, Collection

from laggard.errors import UsageError
from laggard.readers.base import ReadOptions
from laggard.readers.tables.step_columns import field_of
from laggard.readers.text.header import column_name

Rename = Callable[[str], str]


def renaming(options: ReadOptions, names: Collection[str]) -> Rename:
    """For a table with these columns. `rank=worker` makes its column `worker` the rank."""
    ours: dict[str, str] = {}
    for pair in (pair for pair in options.columns if "=" in pair):
        meaning, _, name = map(column_name, pair.partition("="))
        if field_of(meaning) is None:
            raise UsageError(
                f"--columns {pair}: a step table has no {meaning!r}; put Laggard's name first, "
                "as in rank=worker"
            )
        ours[name] = meaning
    if ours.keys().isdisjoint(names):
        return str
    # A column that has one of those meanings by its own name gives way.
    ours = {name: meaning for name, meaning in ours.items() if name in names}
    ours = {meaning: f"unused_{meaning}" for meaning in ours.values()} | ours
    return lambda name: ours.get(name, name)


def renamed(options: ReadOptions, names: Collection[str]) -> list[str]:
    return list(map(renaming(options, names), names))


def names_by_key(keys: Collection[str], options: ReadOptions) -> dict[str, str]:
    """Our name for each key of a JSON object, or column of a Parquet file."""
    return dict(zip(keys, renamed(options, list(map(column_name, keys))), strict=True))


def given_header(options: ReadOptions) -> tuple[str, ...]:
    return tuple(column_name(name) for name in options.columns if "=" not in name)
