'''One module per command. A module is found by its name.

`<name>.py` defines a function `<name>`, or, for a command with subcommands, `app = typer.Typer()`:

    def skew(
        targets: Targets, inputs: Inputs, format: FormatOption = None, out: OutOption = None
    ) -> None:
        """The first line appears in `laggard --help`.

        Example:
          laggard skew run-17 --format csv
        """
        from laggard.api.skew import skew

        emit(skew(inputs.resolve(targets)), format, out)

- Import the API and renderers inside the function: `--help` loads every module here.
- A parameter of type `Inputs` stands for all the options that say how raw input is read.
- Raise a `LaggardError` to fail, and `typer.Exit(CONDITION_MET)` when `--fail-on` applies.
- Add the command to a section of `--help`, in `_COMMANDS_BY_TASK` of cli/app.py.
- After a change, `python docs/generate_commands.py` brings docs/commands.md up to date.
'''
