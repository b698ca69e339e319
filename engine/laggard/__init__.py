"""Finds stragglers in distributed training: who is late, why, what it costs and what to do.

Names load on first use, so that importing `laggard.recorder` in a training loop stays light.
"""

import importlib
from typing import TYPE_CHECKING, Any

from laggard.version import VERSION

if TYPE_CHECKING:
    from laggard.analysis.diagnosis.results import Diagnosis, Finding
    from laggard.api.advise import advise
    from laggard.api.bubbles import bubble_gaps, bubbles
    from laggard.api.capture import capture
    from laggard.api.compare import compare
    from laggard.api.diagnose import diagnose
    from laggard.api.doctor import doctor
    from laggard.api.export import export_markdown, export_schema, export_table, export_trace
    from laggard.api.fleet import fleet, write_fleet_metrics, write_fleet_page
    from laggard.api.goodput import goodput
    from laggard.api.ingest import ingest, ingest_prometheus
    from laggard.api.jobs import jobs
    from laggard.api.lake import (
        compact_lake,
        expire_lake,
        lake_files,
        remove_job,
        repair_lake,
        verify_lake,
    )
    from laggard.api.nodes import (
        node_commands,
        node_exclusions,
        node_failures,
        node_history,
        nodes,
        record_node_action,
    )
    from laggard.api.qualify import qualify
    from laggard.api.query import query, query_list
    from laggard.api.report import write_report
    from laggard.api.run import job_environment
    from laggard.api.simulator_page import write_simulator_page
    from laggard.api.skew import skew, skew_series
    from laggard.api.sql import sql, sql_stream
    from laggard.api.step import step
    from laggard.api.sweep import sweep
    from laggard.api.synth import Fault, Layout, Noise, Recording, synth
    from laggard.api.tails import tail_series, tails
    from laggard.api.watch import watch
    from laggard.api.whatif import whatif
    from laggard.errors import InputError, LaggardError, LakeError, UsageError
    from laggard.lake import Lake
    from laggard.readers.base import ReadOptions
    from laggard.server.run import serve
    from laggard.server.single_pass import ingest_each

__version__ = VERSION

_HOMES = {
    "analysis.diagnosis.results": ["Diagnosis", "Finding"],
    "api.advise": ["advise"],
    "api.bubbles": ["bubble_gaps", "bubbles"],
    "api.capture": ["capture"],
    "api.compare": ["compare"],
    "api.diagnose": ["diagnose"],
    "api.doctor": ["doctor"],
    "api.export": ["export_markdown", "export_schema", "export_table", "export_trace"],
    "api.fleet": ["fleet", "write_fleet_metrics", "write_fleet_page"],
    "api.goodput": ["goodput"],
    "api.ingest": ["ingest", "ingest_prometheus"],
    "api.jobs": ["jobs"],
    "api.lake": [
        "compact_lake",
        "expire_lake",
        "lake_files",
        "remove_job",
        "repair_lake",
        "verify_lake",
    ],
    "api.nodes": [
        "node_commands",
        "node_exclusions",
        "node_failures",
        "node_history",
        "nodes",
        "record_node_action",
    ],
    "api.qualify": ["qualify"],
    "api.query": ["query", "query_list"],
    "api.report": ["write_report"],
    "api.run": ["job_environment"],
    "api.simulator_page": ["write_simulator_page"],
    "api.skew": ["skew", "skew_series"],
    "api.sql": ["sql", "sql_stream"],
    "api.step": ["step"],
    "api.sweep": ["sweep"],
    "api.synth": ["Fault", "Layout", "Noise", "Recording", "synth"],
    "api.tails": ["tail_series", "tails"],
    "api.watch": ["watch"],
    "api.whatif": ["whatif"],
    "errors": ["InputError", "LaggardError", "LakeError", "UsageError"],
    "lake": ["Lake"],
    "readers.base": ["ReadOptions"],
    "server.run": ["serve"],
    "server.single_pass": ["ingest_each"],
}
_PACKAGES = ("kernels", "recorder", "simulate")

__all__ = [
    "Diagnosis",
    "Fault",
    "Finding",
    "InputError",
    "LaggardError",
    "Lake",
    "LakeError",
    "Layout",
    "Noise",
    "ReadOptions",
    "Recording",
    "UsageError",
    "advise",
    "bubble_gaps",
    "bubbles",
    "capture",
    "compact_lake",
    "compare",
    "diagnose",
    "doctor",
    "expire_lake",
    "export_markdown",
    "export_schema",
    "export_table",
    "export_trace",
    "fleet",
    "goodput",
    "ingest",
    "ingest_each",
    "ingest_prometheus",
    "job_environment",
    "jobs",
    "lake_files",
    "node_commands",
    "node_exclusions",
    "node_failures",
    "node_history",
    "nodes",
    "qualify",
    "query",
    "query_list",
    "record_node_action",
    "remove_job",
    "repair_lake",
    "serve",
    "skew",
    "skew_series",
    "sql",
    "sql_stream",
    "step",
    "sweep",
    "synth",
    "tail_series",
    "tails",
    "verify_lake",
    "watch",
    "whatif",
    "write_fleet_metrics",
    "write_fleet_page",
    "write_report",
    "write_simulator_page",
]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"{__name__}.{name}")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_PACKAGES]
