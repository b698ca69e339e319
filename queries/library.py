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

    def value(self, given: object) -> Any:
        """The given value, or its text from a command line, as this parameter's type."""
        if given is None:
            return None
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
    sql: str

    def bind(self, given: Mapping[str, object]) -> dict[str, Any]:
        """A checked value for every parameter."""
        known = [parameter.name for parameter in self.parameters]
        for name in given.keys() - known:
            hint = _suggest(name, known) or f"it takes {', '.join(known) or 'none'}"
            raise UsageError(f"query {self.name} has no parameter {name!r}; {hint}")
        values = {}
        for each in self.parameters:
            if given.get(each.name) is not None:
                values[each.name] = each.value(given[each.name])
            elif each.default is not None:
                values[each.name] = each.default_value()
            else:
                raise UsageError(f"query {self.name} needs {each.name}: {each.meaning}")
        return values

    def text(self, given: Mapping[str, object], quote: Callable[[Any], str]) -> str:
        """The SQL with its values written in, ready to paste."""
        values = self.bind(given)
        return re.sub(r"\$(\w+)", lambda match: quote(values[match[1]]), self.sql)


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
    sql = "\n".join(lines[body:]).strip()
    return Query(name, question, " ".join(details), tuple(parameters), columns, sql)


def _suggest(name: str, known: Iterable[str]) -> str | None:
    nearest = difflib.get_close_matches(name, list(known), n=1)
    return f"did you mean {nearest[0]}?" if nearest else None
