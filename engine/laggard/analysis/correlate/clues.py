"""Finds telemetry that differs between a suspect and its peers while the job is slow."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from laggard.analysis.correlate import signals
from laggard.analysis.correlate.hosts import about
from laggard.analysis.correlate.periods import SECOND_NS, Periods
from laggard.analysis.correlate.readings import SERIES
from laggard.analysis.correlate.signals import Signal

# A suspect's level must be this many times its peers', and this many times its own in normal steps.
_OVER_PEERS, _OVER_NORMAL = 3, 2
# A profile lasts seconds, and often falls between two scrapes.
NEARBY_NS = 60 * SECOND_NS
# An increase over a longer gap than this cannot be placed in time.
_LONGEST_GAP_NS = 600 * SECOND_NS
_LONGEST_WARNING_NS = 30 * SECOND_NS


@dataclass(frozen=True)
class Clue:
    detail: str | None
    evidence: str
    host: str
    gpu: int | None
    # The machine and its part, in words.
    where: str
    signal: Signal | None = None
    # Whether the other hosts show it too.
    shared: bool = False


@dataclass(frozen=True)
class Suspects:
    """Where the suspect ranks ran. If no rank is `blamed`, each host is compared with the rest."""

    places: pl.DataFrame
    peers: pl.DataFrame
    blamed: bool

    def among(self, rows: pl.DataFrame) -> pl.DataFrame:
        """The rows about a suspect's own GPU or NIC, or about its whole host."""
        rows = about(rows, self.places)
        nics = self.places.select("host", "nics").explode("nics").drop_nulls()
        named = nics.filter(pl.col("nics").str.contains(r"^\w+:\d+$"))
        used = named.select(pl.concat_str("host", "nics", separator=" ")).to_series()
        part = pl.concat_str("host", "device", separator=" ")
        other_nic = (
            pl.col("metric").str.starts_with("ib_")
            & pl.col("host").is_in(named["host"].implode())
            & ~part.is_in(used.implode())
        )
        return rows.filter(~other_nic.fill_null(False)) if "metric" in rows else rows

    def peers_of(self, rows: pl.DataFrame, host: str, gpu: int | None) -> pl.DataFrame:
        """The rows that a reading of this host, or of this GPU, is compared with."""
        rows = about(rows, self.peers)
        if gpu is None:
            hosts = self.places["host"] if self.blamed else pl.Series([host])
            return rows.filter(~pl.col("host").is_in(hosts.implode()))
        return rows.filter((pl.col("host") != host) | pl.col("gpu").ne_missing(gpu))


def place_name(host: str, gpu: int | None, device: str | None = None) -> str:
    if gpu is not None:
        return f"{host} GPU {gpu}"
    return f"{host} {device}" if device else host


def signal_clue(
    signal: Signal, samples: pl.DataFrame, periods: Periods, suspects: Suspects
) -> Clue | None:
    rows = signals.read(signal, samples)
    if rows.is_empty():
        return None
    summary = _summary(_weighted(rows, periods))
    level, normal = pl.col("level"), pl.col("normal_level")
    candidates = suspects.among(summary).filter(
        level >= signal.floor, pl.col("sum") >= signal.least
    )
    # A GPU is hot for a while before it throttles.
    if signal not in signals.WARMTH:
        candidates = candidates.filter(level >= _OVER_NORMAL * normal.fill_null(0))
    for row in candidates.sort("level", *SERIES, descending=True).head(8).iter_rows(named=True):
        peers = _peers(suspects.peers_of(summary, row["host"], row["gpu"]), row)
        high = peers["level"].quantile(0.75, "higher")
        apart = high is not None and row["level"] >= _OVER_PEERS * high
        # A fault that slows every rank may show on every host. It then counts only if it appears
        # and disappears with the slowness.
        timely = (
            row["normal_level"] is not None and row["level"] >= _OVER_PEERS * row["normal_level"]
        )
        if apart or (timely and not suspects.blamed):
            where = place_name(row["host"], row["gpu"], row["device"])
            shared = not apart and peers.height > 0
            evidence = _evidence(signal, row, peers, where)
            where = "the job's hosts" if shared else where
            return Clue(signal.detail, evidence, row["host"], row["gpu"], where, signal, shared)
    return None


def _weighted(rows: pl.DataFrame, periods: Periods) -> pl.DataFrame:
    """Adds `slow` and `normal`: how much of the slow and of the normal period each row covers."""
    times = rows["time_ns"].to_numpy()
    first, last = periods.span
    if "since_ns" in rows:
        since = rows["since_ns"].to_numpy()
        placed = times - since <= max(_LONGEST_GAP_NS, 2 * (last - first))
        slow = periods.slow.overlap(since, times) * placed
        return rows.with_columns(
            slow=slow, normal=periods.normal.overlap(since, times) * (slow == 0)
        )
    gaps = np.diff(times)
    # An exporter may repeat its last reading for one more scrape.
    lag = min(int(np.median(gaps[gaps > 0])) if (gaps > 0).any() else 1, NEARBY_NS)
    in_normal = periods.normal.near(times)
    # A record that ended before a long slowness began says nothing about it.
    before = NEARBY_NS if last - first < NEARBY_NS else 1
    rows = rows.with_columns(
        slow=periods.slow.near(times),
        normal=in_normal & ~periods.slow.near(times, lag, lag),
        nearby=periods.slow.near(times, before, NEARBY_NS) & ~in_normal,
        increase=0.0,
    )
    return rows.with_columns(
        slow=pl.when(pl.col("slow").any().over(SERIES)).then("slow").otherwise("nearby")
    ).cast({"slow": pl.Int64, "normal": pl.Int64})


def _summary(rows: pl.DataFrame) -> pl.DataFrame:
    def mean(name: str, weight: str) -> pl.Expr:
        return ((pl.col(name) * pl.col(weight)).sum() / pl.col(weight).sum()).fill_nan(None)

    return (
        rows.group_by(SERIES)
        .agg(
            level=mean("level", "slow"),
            shown=mean("shown", "slow"),
            normal_level=mean("level", "normal"),
            normal_shown=mean("shown", "normal"),
            sum=pl.col("increase").filter(pl.col("slow") > 0).sum(),
        )
        .drop_nulls("level")
    )


def _peers(rows: pl.DataFrame, suspect: dict[str, object]) -> pl.DataFrame:
    """One row for each peer: the worst of its devices."""
    rows = rows.filter(
        pl.col("metric") == suspect["metric"], pl.col("gpu").is_null() == (suspect["gpu"] is None)
    )
    return rows.sort("level").unique(["host", "gpu"], keep="last")


def _evidence(signal: Signal, row: dict[str, object], peers: pl.DataFrame, where: str) -> str:
    def figure(value: object) -> str:
        assert isinstance(value, float)
        number = f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return f"{number}{'' if signal.unit[:1] in '%/' else ' '}{signal.unit}"

    against = []
    if peers.height:
        kind = "host" if row["gpu"] is None else "GPU"
        others = f"{peers.height:,} other {kind}{'s' if peers.height > 1 else ''}"
        against.append(f"{figure(peers['shown'].median())} on {others}")
    if row["normal_shown"] is not None:
        against.append(f"{figure(row['normal_shown'])} in normal steps")
    count = f" ({row['sum']:,.0f} in all)" if signal.least else ""
    return (
        f"{where}: {signal.name} ({row['metric']}) at {figure(row['shown'])} while the job was "
        f"slow{count}, against {' and '.join(against)}"
    )


def event_clues(events: pl.DataFrame, periods: Periods | None, suspects: Suspects) -> list[Clue]:
    """Xids and NCCL's link errors, unless most peers or the normal steps have them too."""
    clues = []
    kind, code = pl.col("kind"), pl.col("code")
    # Status 5 only says that some other request failed first.
    link = ((kind == "link_error") & code.ne_missing(5)) | (kind == "port_event")
    for detail, chosen in (("xid", kind == "xid"), ("link_errors", link)):
        rows = _timed(events.filter(chosen), periods)
        slow = rows.filter("slow")
        for row in suspects.among(slow).unique(["host", "gpu"], maintain_order=True).to_dicts():
            own = rows.filter(pl.col("gpu").eq_missing(row["gpu"]), host=row["host"])
            hosts = set(suspects.peers["host"]) - set(suspects.places["host"])
            common = bool(hosts) and 2 * len(hosts & set(slow["host"])) >= len(hosts)
            if not common and own["slow"].sum() > _OVER_NORMAL * own["normal"].sum():
                where = place_name(row["host"], row["gpu"], row["device"])
                what = f"Xid {row['code']}" if detail == "xid" else "NCCL reported a link error"
                when = "in this job's log" if row["time_assumed"] else "as the job was slow"
                evidence = f"{where}: {what} {when}: {row['message'][:160]}"
                clues.append(Clue(detail, evidence, row["host"], row["gpu"], where))
                break
    return clues


def _timed(rows: pl.DataFrame, periods: Periods | None) -> pl.DataFrame:
    undated = rows["time_assumed"].to_numpy()
    if periods is None:
        return rows.with_columns(slow=undated, normal=False)
    times = rows["time_ns"].to_numpy()
    in_normal = periods.normal.near(times)
    # A fault comes a moment before the steps that it slows, and logs keep whole seconds.
    lead = max(2 * periods.step_ns, 2 * SECOND_NS)
    slow = periods.slow.near(times, lead) | (periods.slow.near(times, NEARBY_NS) & ~in_normal)
    # The longer the slowness lasts, the less likely it is that an event just before it is a
    # coincidence.
    first, last = periods.span
    slow |= (times <= first) & (first - times <= min((last - first) // 10, _LONGEST_WARNING_NS))
    return rows.with_columns(slow=slow | undated, normal=in_normal & ~slow & ~undated)


def socket_clue(suspects: Suspects) -> Clue | None:
    """A suspect whose NCCL uses sockets, where most peers have a faster network."""
    on_sockets = suspects.places.filter(transport="Socket").sort("rank")
    known = suspects.peers.drop_nulls("transport")
    faster = known.filter(pl.col("transport") != "Socket")
    if on_sockets.is_empty() or faster.is_empty() or 2 * faster.height < known.height:
        return None
    rank, host = on_sockets.select("rank", "host").row(0)
    evidence = (
        f"{host}: NCCL on rank {rank} uses TCP sockets, while {faster.height:,} other "
        f"{'ranks use' if faster.height > 1 else 'rank uses'} {faster['transport'][0]}"
    )
    return Clue("socket_fallback", evidence, host, None, host)
