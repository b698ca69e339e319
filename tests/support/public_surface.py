"""Lists everything that programs may rely on. Run it to add new names to public-surface.txt."""

import dataclasses
import importlib
import inspect
import tempfile
import typing
from pathlib import Path

import polars as pl
import typer.main

import laggard
from laggard import queries
from laggard.cli import app
from laggard.lake.tables import TABLES

RELEASED = Path(__file__).parents[1] / "project" / "public-surface.txt"
EXAMPLE = Path(__file__).parents[2] / "data" / "gloo-slow-rank"
MEMBERS = {
    "laggard": laggard.__all__,
    "laggard.api.synth": ("Fault", "Layout", "Noise", "Recording", "Truth", "synth", "truth_path"),
    "laggard.kernels": laggard.kernels.__all__,
    "laggard.recorder": ("Recorder",),
    "laggard.simulate": laggard.simulate.__all__,
}
METHODS = {
    "laggard.Lake": ("sql", "query", "jobs", "stream"),
    "laggard.Fault": ("parse",),
    "laggard.recorder.Recorder": (
        *(name for name in vars(laggard.recorder.Recorder) if not name.startswith("_")),
        *("__enter__", "__exit__"),
    ),
}


def surface():
    names = {
        f"{module}.{name}": getattr(importlib.import_module(module), name)
        for module, members in MEMBERS.items()
        for name in members
    }
    for owner, methods in METHODS.items():
        names |= {f"{owner}.{name}": getattr(names[owner], name) for name in methods}
    lines = [line for name, value in names.items() for line in python_lines(name, value)]
    lines += command_lines("laggard", typer.main.get_command(app.build_app(app.command_names())))
    for table in (table for table in TABLES.values() if not table.internal):
        lines += [f"table {table.name}.{column.name} {column.type}" for column in table.columns]
    for query in map(queries.find, queries.names()):
        lines.append(f"query {query.name}")
        lines += [f"query {query.name}({parameter.name})" for parameter in query.parameters]
        lines += [f"query {query.name}.{column}" for column in query.columns]
    with tempfile.TemporaryDirectory() as folder:
        for name, frame in returned_frames(laggard.Lake(folder)):
            lines += [f"frame {name}.{column}" for column in frame.schema]
    return set(lines)


def returned_frames(lake):
    """A frame's columns are declared nowhere else, so each function is run on the example."""
    job = laggard.ingest(EXAMPLE, lake=lake).job
    yield "query_list", laggard.query_list()
    for name in ("jobs", "nodes", "node_history", "node_commands"):
        yield name, getattr(laggard, name)(lake=lake)
    yield "lake_files", laggard.lake_files("steps", lake=lake)
    yield "record_node_action", laggard.record_node_action("quarantine", "node-2", lake=lake)
    for name in ("skew", "skew_series", "tail_series", "bubbles", "bubble_gaps"):
        yield name, pl.DataFrame(getattr(laggard, name)(job, lake=lake))
    for key in ("stage", "rank", "step", "phase", "label"):
        yield f"bubbles(by={key})", laggard.bubbles(job, by=key, lake=lake)
    for name in ("tails", "whatif", "goodput", "advise"):
        yield from frame_fields(getattr(laggard, name)(job, lake=lake))
    first_step = laggard.sql("SELECT min(step) FROM steps", lake=lake).item()
    yield from frame_fields(laggard.step(job, first_step, lake=lake))
    yield from frame_fields(laggard.compare(job, job, lake=lake))
    yield from frame_fields(laggard.fleet(lake=lake))
    yield from frame_fields(laggard.node_failures(lake=lake))


def frame_fields(result):
    for field in dataclasses.fields(result):
        if isinstance(value := getattr(result, field.name), pl.DataFrame):
            yield f"{type(result).__name__}.{field.name}", value


def python_lines(name, value):
    yield f"python {name}"
    if isinstance(value, type) and issubclass(value, Exception):
        return
    if not callable(value):
        return
    for position, parameter in enumerate(inspect.signature(value).parameters.values()):
        place = f" at {position}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"python {name}({parameter.name}){place}"
    is_function = inspect.isfunction(value)
    yield from field_lines(value.__annotations__.get("return") if is_function else value)


def field_lines(annotation):
    """The fields of results, which are also the fields of `--format json`."""
    for argument in typing.get_args(annotation):
        yield from field_lines(argument)
    if dataclasses.is_dataclass(annotation):
        for field in dataclasses.fields(annotation):
            yield f"field {annotation.__name__}.{field.name}"
            yield from field_lines(field.type)
    elif isinstance(annotation, type) and issubclass(annotation, tuple):
        for position, name in enumerate(getattr(annotation, "_fields", ())):
            yield f"field {annotation.__name__}.{name} at {position}"


def command_lines(path, command):
    yield f"command {path}"
    for parameter in command.params:
        yield from (f"command {path} {flag}" for flag in parameter.opts if flag.startswith("-"))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from command_lines(f"{path} {name}", subcommand)


if __name__ == "__main__":
    kept = RELEASED.read_text().splitlines() if RELEASED.exists() else []
    RELEASED.write_text("\n".join(sorted({*kept, *surface()})) + "\n")
