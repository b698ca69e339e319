"""Lists everything that programs may rely on. Run it to add new names to public-surface.txt."""

import dataclasses
import inspect
import typing
from pathlib import Path

import typer.main

import laggard
from laggard.cli import app
from laggard.lake.tables import TABLES

RELEASED = Path(__file__).parents[1] / "project" / "public-surface.txt"
LAKE_METHODS = ("sql", "query", "jobs", "stream")
SUBMODULES = {
    "kernels": ("rolling_quantiles", "rolling_moments", "skew", "bubbles"),
    "recorder": ("Recorder",),
    "simulate": laggard.simulate.__all__,
}


def surface():
    names = {f"laggard.{name}": getattr(laggard, name) for name in laggard.__all__}
    names |= {f"laggard.Lake.{name}": getattr(laggard.Lake, name) for name in LAKE_METHODS}
    for module, members in SUBMODULES.items():
        names |= {f"laggard.{module}.{n}": getattr(getattr(laggard, module), n) for n in members}
    lines = [line for name, value in names.items() for line in python_lines(name, value)]
    lines += command_lines("laggard", typer.main.get_command(app.build_app(app.command_names())))
    for table in (table for table in TABLES.values() if not table.internal):
        lines += [f"table {table.name}.{column.name} {column.type}" for column in table.columns]
    for query in laggard.query_list().iter_rows(named=True):
        lines.append(f"query {query['name']}")
    return set(lines)


def python_lines(name, value):
    yield f"python {name}"
    if isinstance(value, type) and issubclass(value, Exception):
        return
    for position, parameter in enumerate(inspect.signature(value).parameters.values()):
        place = f" at {position}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"python {name}({parameter.name}){place}"
    if inspect.isfunction(value):
        yield from field_lines(value.__annotations__.get("return"))


def field_lines(annotation):
    """The fields of results, which are also the fields of `--format json`."""
    for argument in typing.get_args(annotation):
        yield from field_lines(argument)
    if dataclasses.is_dataclass(annotation):
        for field in dataclasses.fields(annotation):
            yield f"field {annotation.__name__}.{field.name}"
            yield from field_lines(field.type)


def command_lines(path, command):
    yield f"command {path}"
    for parameter in command.params:
        yield from (f"command {path} {flag}" for flag in parameter.opts if flag.startswith("-"))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from command_lines(f"{path} {name}", subcommand)


if __name__ == "__main__":
    kept = RELEASED.read_text().splitlines() if RELEASED.exists() else []
    RELEASED.write_text("\n".join(sorted({*kept, *surface()})) + "\n")
