"""Gauges in Prometheus's text format. What is unknown is absent: zero would read as good news."""

from collections.abc import Iterable, Mapping

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def gauge(name: str, meaning: str, value: float | None) -> str:
    return labelled(name, meaning, [({}, value)])


def gauges(name: str, meaning: str, label: str, values: Mapping[str, float]) -> str:
    return labelled(name, meaning, (({label: key}, value) for key, value in values.items()))


def labelled(
    name: str, meaning: str, samples: Iterable[tuple[Mapping[str, str], float | None]]
) -> str:
    lines = [f"laggard_{name}{_braced(of)} {value}\n" for of, value in samples if value is not None]
    header = f"# HELP laggard_{name} {meaning}\n# TYPE laggard_{name} gauge\n"
    return header + "".join(lines) if lines else ""


def _braced(labels: Mapping[str, str]) -> str:
    pairs = ",".join(f'{label}="{text.translate(_ESCAPES)}"' for label, text in labels.items())
    return f"{{{pairs}}}" if pairs else ""
