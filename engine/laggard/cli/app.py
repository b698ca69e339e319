"""Builds the `laggard` program from the modules in `commands`."""

import atexit
import ctypes
import gc
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from laggard.cli import commands
from laggard.cli.messages import explained_failures, messages_on_stderr
from laggard.cli.options import with_input_options

_HELP = """Finds stragglers in distributed training: who is late, why, what it costs and what to do.

Example:
  laggard diagnose traces/run-17

The exit status is 0 on success, 1 if something is wrong with the input or the lake (Laggard's store
of what it has read), 2 for wrong usage, and 3 if a --fail-on condition was met.
"""
# The sections of --help. A command that is not listed here appears in a last section.
_COMMANDS_BY_TASK = {
    "Find out why a job is slow": ("diagnose", "report", "step", "tails", "skew", "bubbles"),
    "Decide what to do about it": ("advise", "whatif", "compare", "goodput"),
    "Record and watch running jobs": ("run", "watch", "capture", "serve", "bundle"),
    "Look after a cluster": ("fleet", "nodes", "sweep", "qualify"),
    "Store and query data": ("ingest", "jobs", "query", "sql", "export", "lake"),
    "Experiment, and check the installation": ("synth", "simulate", "doctor"),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    if arguments is None:
        arguments = sys.argv[1:]
        _lighten_process(arguments)
    arguments = list(arguments)
    names = command_names()
    # Building every command's options would slow the start of the one that runs.
    app = build_app(arguments[:1] if arguments and arguments[0] in names else names)
    try:
        typer.main.get_command(app).main(arguments, prog_name="laggard")
    except SystemExit as stop:
        if isinstance(stop.code, str):
            raise
        return stop.code or 0
    return 0


def command_names() -> list[str]:
    modules = pkgutil.iter_modules(commands.__path__)
    return sorted(module.name for module in modules if not module.name.startswith("_"))


def commands_by_task(names: Iterable[str]) -> dict[str, list[str]]:
    """The commands under headings that say what a user is trying to do."""
    present = set(names)
    tasks = {
        task: [name for name in listed if name in present]
        for task, listed in _COMMANDS_BY_TASK.items()
    }
    tasks["Other commands"] = sorted(present.difference(*tasks.values()))
    return {task: listed for task, listed in tasks.items() if listed}


def build_app(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        cls=_Program,
        help=_keep_layout(_HELP),
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_program_options)
    for name in names:
        module = importlib.import_module(f"{commands.__name__}.{name}")
        if isinstance(group := getattr(module, "app", None), typer.Typer):
            app.add_typer(group, name=name, no_args_is_help=group.registered_callback is None)
        else:
            app.command(name)(getattr(module, name))
    _prepare(app)
    return app


def _lighten_process(arguments: Sequence[str]) -> None:
    """Start-up savings that only a process of our own may make."""
    # Imports make a million objects and no garbage, and the last collection frees nothing of use.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    _reuse_freed_memory()
    # Dask and PyTorch may have their own use for them.
    if not any(word.startswith(("--scheduler", "sweep")) for word in arguments):
        sys.meta_path.insert(0, _WithoutUnusedLibraries())


def _reuse_freed_memory() -> None:
    """By default glibc returns large arrays to the system, and faults in each page of the next."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.pythonapi, "mallopt", None)):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 64 * 2**20)
        mallopt(mmap_threshold, 32 * 2**20)


class _WithoutUnusedLibraries:
    """Wherever they are installed, PyArrow imports pandas and Numba imports SciPy, both slowly."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in ("pandas", "scipy"):
            raise ModuleNotFoundError(f"the laggard command does not load {name}", name=name)


class _Program(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        with messages_on_stderr(), explained_failures():
            return super().invoke(ctx)

    def list_commands(self, ctx: Any) -> list[str]:
        return sorted(self.commands)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        margin = max(map(len, self.commands))
        for task, names in commands_by_task(self.commands).items():
            with formatter.section(task):
                formatter.write_dl(
                    [(name.ljust(margin), self.commands[name].short_help) for name in names]
                )


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"laggard {version('laggard')}")
        raise typer.Exit


def _program_options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def _prepare(app: typer.Typer) -> None:
    """Gives every command, however nested, its shared options and its laid-out help."""
    for command in app.registered_commands:
        assert command.callback is not None
        command.help = _keep_layout(command.help or inspect.getdoc(command.callback) or "")
        command.short_help = _first_paragraph(command.help)
        command.callback = with_input_options(command.callback)
    for group in app.registered_groups:
        nested = group.typer_instance
        assert nested is not None
        group.help = _keep_layout(typer.main.solve_typer_info_help(group) or "")
        group.short_help = _first_paragraph(group.help)
        _prepare(nested)


def _first_paragraph(text: str) -> str:
    """The list of commands would otherwise cut it off at the end of the line."""
    return " ".join(text.split("\n\n")[0].split())


def _keep_layout(text: str) -> str:
    """Marks paragraphs with indented lines, such as examples, so that they are not refilled."""
    paragraphs = inspect.cleandoc(text).split("\n\n")
    return "\n\n".join(
        f"\b\n{lines}" if "\n " in f"\n{lines}" and "\b" not in lines else lines
        for lines in paragraphs
    )
