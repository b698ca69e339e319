"""The rank that a file's name suggests."""

import re

from laggard.readers.files import InputFile

_NUMBER = r"[-_ =]?(\d{1,7})(?!\d)"
# In order of trust. A bare number is never taken from `host_pid.timestamp.pt.trace.json`, the
# profiler's default name, or from `libkineto_activities_pid.json`.
_RANK = re.compile(rf"(?<![a-z])(?<!local[-_])(?:global_?)?rank{_NUMBER}")
_WORKER = re.compile(rf"(?<![a-z])(?:worker|r)(?!_\d+\.\d{{9}}){_NUMBER}(?![-_]\d+\.\d{{9}})")
_BARE = re.compile(r"(?:(?:trace|profile|prof|kineto|report|timeline)[-_.]?)?(\d{1,5})(?:\.|$)")


def rank_in_name(file: InputFile) -> int | None:
    *_, folder, name = ["", *file.name.lower().replace("\\", "/").split("/")]
    match = (
        _RANK.search(name) or _RANK.fullmatch(folder) or _WORKER.search(name) or _BARE.match(name)
    )
    return int(match[1]) if match else None
