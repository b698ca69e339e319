"""Reads the query files and checks the values given for their parameters."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import resources
from typing import Any

from laggard.errors import UsageError

_PARAMETER = re.compile(r"param (\w+) (VARCHAR|INTEGER|BIGINT|DOUBLE)(?: = ('[^']*'|\S+))?: (.+)")
_COLUMN = re.compile(r"column (\w+): (.+)")
_INTEGER_BITS = {"INTEGER": 31, "BIGINT": 63}


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    meaning: str
    # As SQL, so "NULL" is a default too. None if the parameter is required.
    default: str | None

    @property
    def required(self) -> bool:
        return self.default is None

    def value(self, given: object) -> Any:
        """The given value, or its text from a command line, as this parameter's type."""
        try:
            if self.type == "VARCHAR":
                return str(given)
            if self.type == "DOUBLE":
                return float(str(given))
            if abs(number := int(str(given))) < 2 ** _INTEGER_BITS[self.type]:
                return number
        except ValueError:
            pass
        kind = "a number" if self.type == "DOUBLE" else f"a whole number ({self.type})"
        raise UsageError(f"{self.name} must be {kind}, not {given!r}")

    def default_value(self) -> Any:
        return None if self.default in (None, "NULL") else self.value(str(self.default).strip("'"))


@dataclass(frozen=True)
class Query:
    name: str
    question: str
    details: str
    parameters: tuple[Parameter, ...]
    # Each column of the result, and its meaning.
    columns: dict[str, str]
    header: str
    sql: str

    def bind(self, given: Mapping[str, object]) -> dict[str, Any]:
        """A checked value for every parameter."""
        values = self._known_values(given)
        for each in self.parameters:
            if each.name not in values:
                option = "--job ID" if each.name == "job" else f"--param {each.name}=VALUE"
                raise UsageError(f"query {self.name} needs {each.name} ({each.meaning}): {option}")
        return values

    def text(self, given: Mapping[str, object], quote: Callable[[Any], str]) -> str:
        """The whole file, ready to paste. A parameter with no value stays as it is."""
        quoted = {name: quote(value) for name, value in self._known_values(given).items()}
        filled = re.sub(r"\$(\w+)", lambda match: quoted.get(match[1], match[0]), self.sql)
        return f"{self.header}\n{filled}"

    def _known_values(self, given: Mapping[str, object]) -> dict[str, Any]:
        known = {parameter.name: parameter for parameter in self.parameters}
        for name in given.keys() - known.keys():
            hint = _suggest(name, known) or f"it takes {', '.join(known) or 'none'}"
            raise UsageError(f"query {self.name} has no parameter {name!r}; {hint}")
        defaults = {name: each.default_value() for name, each in known.items() if not each.required}
        return defaults | {n: known[n].value(v) for n, v in given.items() if v is not None}


def names() -> list[str]:
    files = (file.name for file in resources.files("laggard.queries").iterdir())
    return sorted(name.removesuffix(".sql") for name in files if name.endswith(".sql"))


@cache
def find(name: str) -> Query:
    stem = name.replace("-", "_")
    if stem not in names():
        hint = _suggest(stem, names()) or "`laggard query` lists them"
        raise UsageError(f"no query named {name!r}; {hint}")
    return parse(
        stem, resources.files("laggard.queries").joinpath(f"{stem}.sql").read_text("utf-8")
    )


def parse(name: str, text: str) -> Query:
    lines = text.splitlines()
    body = next(index for index, line in enumerate(lines) if not line.startswith("--"))
    question, *header = (line.removeprefix("--").strip() for line in lines[:body])
    parameters, columns, details = [], {}, []
    for line in header:
        if found := _PARAMETER.fullmatch(line):
            parameters.append(Parameter(found[1], found[2], found[4], found[3]))
        elif found := _COLUMN.fullmatch(line):
            columns[found[1]] = found[2]
        elif line:
            details.append(line)
    comment, sql = "\n".join(lines[:body]), "\n".join(lines[body:]).strip()
    return Query(name, question, " ".join(details), tuple(parameters), columns, comment, sql)


def _suggest(name: str, known: Iterable[str]) -> str | None:
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"did you mean {nearest[0]}?" if nearest else None
