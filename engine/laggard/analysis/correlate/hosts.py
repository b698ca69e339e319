"""Joins ranks to hosts, GPUs and NICs, whether a host goes by its short or its full name."""

import re
from collections import defaultdict
from collections.abc import Iterable

import polars as pl

from laggard.lake import StoredJob

_KEY = "^[0-9.]+$|^[^.]*"
HOST_KEY_SQL = f"regexp_extract(lower(host), '{_KEY}')"
_HOUR_NS = 3600 * 10**9


def host_key(host: str) -> str:
    """The name up to its first dot, in lower case. An IPv4 address stays whole."""
    return str(re.findall(_KEY, host.lower())[0])


def match_hosts(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """Maps their host names to ours. A short name that fits two hosts is left unmatched."""
    groups: dict[str, tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))
    for side, hosts in enumerate((ours, theirs)):
        for host in hosts:
            groups[host_key(host)][side].add(host)
    matches = {}
    for own, others in groups.values():
        names = {_plain(host) for host in own | others}
        one_machine = all(f"{max(names, key=len)}.".startswith(f"{name}.") for name in names)
        for other in others:
            for host in sorted(own):
                if one_machine or _plain(host) == _plain(other):
                    matches[other] = host
    return matches


def with_our_hosts(rows: pl.DataFrame, ours: pl.Series) -> pl.DataFrame:
    """The rows about our hosts, with `host` spelled as we do."""
    matches = match_hosts(ours.drop_nulls().unique(), rows["host"].drop_nulls().unique())
    host = pl.col("host").replace_strict(matches, default=None, return_dtype=pl.String)
    return rows.with_columns(host).drop_nulls("host")


def about(rows: pl.DataFrame, places: pl.DataFrame) -> pl.DataFrame:
    """The rows about these ranks' hosts and GPUs. An unknown GPU may be any on its host."""
    gpus = places.group_by("host").agg(own=pl.col("gpu"), any=pl.col("gpu").has_nulls())
    own = pl.col("gpu").is_null() | pl.col("any") | pl.col("own").list.contains(pl.col("gpu"))
    return rows.join(gpus, on="host", maintain_order="left").filter(own).drop("own", "any")


def rank_places(job: StoredJob) -> pl.DataFrame:
    """Each rank's host, gpu, stage, clock_offset_ns, pci, nics and transport, where known."""
    ranks = job.read("ranks", ["rank", "host", "gpu", "stage", "clock_offset_ns"])
    # Where each process may see one GPU only, every rank's trace calls its own GPU 0.
    ranks = ranks.with_columns(pl.when(pl.len().over("host", "gpu") == 1).then("gpu"))
    logged = _placements(job, ranks).select(
        "rank", "pci", "nics", "transport", logged_host="host", logged_gpu="gpu"
    )
    return ranks.join(logged, on="rank", how="left", maintain_order="left").select(
        pl.exclude("host", "gpu", "logged_host", "logged_gpu"),
        host=pl.coalesce("host", "logged_host"),
        # A trace numbers only the GPUs that its process may see. NCCL gives the host's number.
        gpu=pl.coalesce("logged_gpu", "gpu"),
    )


def gpus_by_address(job: StoredJob, places: pl.DataFrame) -> pl.DataFrame:
    """Columns host, device (a PCI address) and gpu, as last seen by the end of the job."""
    seen = job.lake.cluster().read("gpus", ["time_ns", "host", "gpu", "pci"])
    seen = seen.sort((pl.col("time_ns") - (job.info.end_ns or 0)).abs())
    both = pl.concat(
        rows.select("host", "gpu", device="pci").drop_nulls()
        for rows in (with_our_hosts(seen, places["host"]), places)
    )
    return both.unique(["host", "device"], keep="first", maintain_order=True)


def _placements(job: StoredJob, ranks: pl.DataFrame) -> pl.DataFrame:
    """The latest NCCL log line about each rank that does not contradict what the job says."""
    rows = job.lake.cluster().read("placements").filter(world_size=job.info.world_size)
    hosts = ranks.select("rank", own="host").drop_nulls()
    matches = match_hosts(hosts["own"].unique(), rows["host"].unique())
    agrees = pl.col("own") == pl.col("host").replace_strict(
        matches, default="", return_dtype=pl.String
    )
    start, end = job.info.start_ns or 0, job.info.end_ns or 0
    meanwhile = pl.col("time_ns").is_between(start - _HOUR_NS, end + _HOUR_NS)
    tied = (pl.col("job") == job.id) & agrees.fill_null(True)
    rows = rows.join(hosts, on="rank", how="left").filter(
        tied | (pl.col("job").is_null() & agrees & meanwhile)
    )
    # Without a host to check against, two processes that claim a rank leave it unknown.
    return (
        rows.filter(pl.col("host").n_unique().over("rank") == 1)
        .sort("time_ns")
        .unique("rank", keep="last")
    )


def _plain(host: str) -> str:
    return host.lower().rstrip(".")
