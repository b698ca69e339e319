"""Gathers the results of node tests, each under the name of its node."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.health.formats import read_node_test
from laggard.readers.health.results import SelfTest, SpeedRun

_KINDS = "a result of laggard sweep, nccl-tests or dcgmi diag -j"
_NO_NAME = ((), ("localhost",))
_SUFFIX = re.compile(r"(?:\.(?:json|log|txt|out))?(?:\.(?:gz|zst))?$")

Found = dict[Path, list[SpeedRun | SelfTest]]


def read_results(paths: Sequence[Path], context: ReadContext) -> Found:
    """A damaged file is an error, since the node that it is about might otherwise pass."""
    found: Found = {}
    seen = set()
    for given in paths:
        for path in _files(given):
            if path.resolve() in seen:
                continue
            seen.add(path.resolve())
            file = InputFile(path)
            if results := read_node_test(file, context):
                found[path] = results
            elif path == given:
                raise InputError(file.name, f"is not {_KINDS}")
            else:
                context.warn(file, f"skipped: not {_KINDS}")
    if not found:
        raise InputError(paths[0], f"no file here is {_KINDS}")
    return found


def _files(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for below in sorted(path.rglob("*")):
        hidden = any(part.startswith(".") for part in below.relative_to(path).parts)
        if below.is_file() and not hidden:
            yield below


def with_hosts(
    found: Found, context: ReadContext
) -> tuple[list[SpeedRun], list[tuple[str, SelfTest]]]:
    """Files that name no host go under --host, else a host in their path, else their own name."""
    named = {host for results in found.values() for result in results for host in _hosts(result)}
    full = _full_names(named)
    nameless = [path for path, results in found.items() if not all(map(_hosts, results))]
    names = _names_for(nameless, full, context)
    runs, self_tests = [], []
    for path, results in found.items():
        for result in results:
            hosts = tuple(sorted({full[host] for host in _hosts(result)})) or (names[path],)
            if isinstance(result, SelfTest):
                self_tests.append((hosts[0], result))
            else:
                runs.append(dataclasses.replace(result, hosts=hosts))
    return runs, self_tests


def _hosts(result: SpeedRun | SelfTest) -> tuple[str, ...]:
    return () if isinstance(result, SelfTest) or result.hosts in _NO_NAME else result.hosts


def _full_names(hosts: set[str]) -> dict[str, str]:
    """nccl-tests cuts a name at its first dot, and other tools do not."""
    dotted = {host: host.partition(".")[0] for host in hosts if "." in host}
    counts = Counter(dotted.values())
    unique = {short: host for host, short in dotted.items() if counts[short] == 1}
    return {host: host for host in hosts} | unique


def _names_for(paths: list[Path], hosts: dict[str, str], context: ReadContext) -> dict[Path, str]:
    if context.options.host or not paths:
        return dict.fromkeys(paths, context.options.host or "")
    top = os.path.commonpath([path.absolute().parent for path in paths])
    labels = {path: str(path.absolute().relative_to(top)) for path in paths}
    stems = Counter(_SUFFIX.sub("", label, count=1) for label in labels.values())
    one_file_name = len(paths) > 1 and len({path.name for path in paths}) == 1
    names = {}
    for path, label in labels.items():
        stem = _SUFFIX.sub("", label, count=1)
        own = str(Path(label).parent) if one_file_name else stem if stems[stem] == 1 else label
        names[path] = _host_in(path, hosts) or os.fsencode(own).decode(errors="replace")
    context.warnings.append(
        f"Files that name no host ({len(paths)}) each count as a node; "
        "use --host if they are all from one"
    )
    return names


def _host_in(path: Path, hosts: dict[str, str]) -> str | None:
    """The longest known host that stands as whole words in the file's name, else its folder's."""
    for name in (path.name, path.absolute().parent.name):
        words = list(re.finditer(r"[^\W_]+", name))
        spans = (name[a.start() : b.end()] for i, a in enumerate(words) for b in words[i:])
        if known := [span for span in spans if span in hosts]:
            return hosts[max(known, key=len)]
    return None
