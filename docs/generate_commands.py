"""Writes commands.md from the command line's own help: `python docs/generate_commands.py`."""

import inspect
from collections.abc import Iterator
from pathlib import Path

import typer

from laggard.cli.app import build_app, command_names, commands_by_task
from laggard.cli.options import Inputs

PAGE = Path(__file__).with_name("commands.md")
_OPENING = """# Commands

<!-- Written by docs/generate_commands.py from the commands' help. -->

A `TARGET` is a job in the lake, or files and folders of raw input. Raw input is recognised by its
content and ingested once; the same command then reuses the result. Results go to standard output,
in the [formats](reports.md#formats) that `--format` names; progress, warnings and errors go to
standard error.

| exit status | meaning |
|---|---|
| 0 | done |
| 1 | something is wrong with the input, the lake or this machine |
| 2 | wrong usage |
| 3 | a `--fail-on` condition was met |
| 130 | interrupted, as by Ctrl-C |
| 141 | the program that was reading standard output closed it |

`laggard --install-completion` sets up bash, zsh, fish or PowerShell to complete commands, options,
jobs and query names.
"""


def commands(group=None, path: str = "laggard") -> Iterator[tuple[str, object]]:
    """Every command and subcommand, with the words that call it."""
    group = group or typer.main.get_command(build_app(command_names()))
    for name, command in sorted(group.commands.items()):
        yield f"{path} {name}", command
        if hasattr(command, "commands"):
            yield from commands(command, f"{path} {name}")


def page() -> str:
    found = dict(commands())
    shared = _options(found["laggard bubbles"], inspect.signature(Inputs).parameters)
    blocks = [_OPENING.strip()]
    for task, names in commands_by_task(command_names()).items():
        index = [
            f"| [`laggard {name}`](#laggard-{name}) "
            f"| {_cell(_paragraphs(found[f'laggard {name}'])[0])} |"
            for name in names
        ]
        blocks += [f"**{task}**", "\n".join(["| command | purpose |", "|---|---|", *index])]
    blocks += ["## Input options", "Commands that read raw input share these.", _table(shared)]
    for path, command in found.items():
        blocks += _section(path, command, shared)
    return "\n\n".join(blocks) + "\n"


def _section(path: str, command, shared: list[str]) -> list[str]:
    blocks = [f"{'#' * (path.count(' ') + 1)} {path}"]
    for paragraph in _paragraphs(command):
        heading, _, rest = paragraph.partition("\n")
        if heading.startswith("Example"):
            blocks.append(f"```console\n{inspect.cleandoc(chr(10) + rest)}\n```")
        else:
            blocks.append(f"```text\n{paragraph}\n```" if "\n " in f"\n{paragraph}" else paragraph)
    rows = _options(command, [parameter.name for parameter in command.params])
    takes_input = sum(row in rows for row in shared) >= len(shared) - 2
    if own := [row for row in rows if not (takes_input and row in shared)]:
        blocks.append(_table(own))
    if takes_input:
        blocks.append("Also takes the [input options](#input-options).")
    return blocks


def _paragraphs(command) -> list[str]:
    return (command.help or "").replace("\b\n", "").split("\n\n")


def _options(command, names) -> list[str]:
    context = typer.Context(command)
    records = (p.get_help_record(context) for p in command.params if p.name in names)
    return [
        "| `{}` | {} |".format(usage.replace("|", "\\|"), _cell(meaning))
        for usage, meaning in filter(None, records)
    ]


def _table(rows: list[str]) -> str:
    return "\n".join(["| argument | meaning |", "|---|---|", *rows])


def _cell(text: str) -> str:
    return " ".join(text.split()).replace("|", "\\|").replace("<", "&lt;")


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
