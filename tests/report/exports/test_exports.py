import gzip
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from markdown_it import MarkdownIt

from laggard.api.export import export_schema, export_trace
from laggard.api.synth import Layout, Recording, synth
from laggard.api.targets import resolve
from laggard.kernels.graph.viewer_layers import nested_layers
from laggard.report.exports.markdown import diagnosis_markdown
from support.cli import laggard
from support.diagnoses import diagnosis, finding

EXAMPLE = Path(__file__).parents[3] / "data" / "gloo-slow-rank"


def spans_by_thread(events):
    threads = defaultdict(list)
    for event in events:
        if event["ph"] == "X":
            start = round(event["ts"] * 1000)
            threads[event["tid"]].append((start, start + round(event["dur"] * 1000), event))
    return threads


def innermost(threads, flow):
    around = [span for span in threads[flow["tid"]] if span[0] < round(flow["ts"] * 1000) < span[1]]
    return max(around, key=lambda span: span[0])[2]


def cross(a, b):
    return a[0] < b[0] < a[1] < b[1]


def test_the_trace_is_on_one_clock_with_arrows_from_the_culprit(tmp_path):
    clocks = Recording(gpus_per_host=1, clock_offset_ms=60_000, clock_drift_ppm=50)
    synth(tmp_path / "job", ranks=4, steps=8, faults=["slow_worker:ranks=2"], recording=clocks)
    out = tmp_path / "trace.json.gz"
    assert laggard("export", "trace", tmp_path / "job", "--steps", "5-6", "--out", out).status == 0
    events = json.loads(gzip.decompress(out.read_bytes()))["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    assert [name.split(",")[0] for name in names.values() if "CULPRIT" in name] == ["rank 2"]

    ends = defaultdict(list)
    for event in events:
        if event["ph"] == "X" and event["args"].get("op") == "all_reduce":
            ends[event["args"]["comm"], event["args"]["seq"]].append(event["ts"] + event["dur"])
    assert {len(members) for members in ends.values()} == {4}
    assert max(np.ptp(members) for members in ends.values()) < 200

    threads = spans_by_thread(events)
    assert not any(cross(a, b) for spans in threads.values() for a in spans for b in spans)
    tails, heads = ({e["id"]: e for e in events if e["ph"] == phase} for phase in "sf")
    assert {names[e["pid"]][:6] for e in tails.values()} == {"rank 2"}
    assert {names[e["pid"]][:6] for e in heads.values()} == {"rank 0", "rank 1", "rank 3"}
    for number, tail in tails.items():
        source, target = (innermost(threads, end) for end in (tail, heads[number]))
        assert source["args"]["seq"] == target["args"]["seq"]
        # Otherwise Perfetto turns the arrow around.
        assert source["ts"] < target["ts"]

    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    last = defaultdict(int)
    for thread, spans in threads.items():
        last[tracks[thread]] = max(last[tracks[thread]], *(end for _, end, _ in spans))
    assert 0 < last["ideal replay"] < last["steps"]


def test_the_trace_holds_every_event_of_its_steps_and_ranks(tmp_path):
    job = resolve(EXAMPLE)
    steps = (job.info.first_step + 1,) * 2
    out = export_trace(job, tmp_path / "trace.json", steps=steps, ranks=[1, 2])
    events = json.loads(out.read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    added = ("steps", "ideal replay")
    spans = [e for e in events if e["ph"] == "X" and e["cat"] != "wait_end"]
    written = [e["name"] for e in spans if tracks[e["tid"]] not in added]
    assert sorted(written) == sorted(job.read("events", steps=steps, ranks=[1, 2])["name"])


def test_no_span_starts_before_zero_where_perfetto_would_drop_it(tmp_path):
    job = resolve(EXAMPLE)
    for step in range(job.info.first_step, job.info.last_step + 1):
        out = export_trace(job, tmp_path / "trace.json", steps=(step, step))
        events = json.loads(out.read_text())["traceEvents"]
        assert min(event["ts"] for event in events if event["ph"] == "X") == 0


def test_a_large_step_table_is_traced_around_its_culprit(tmp_path):
    table = Recording(kind="parquet")
    synth(tmp_path / "job", ranks=256, faults=["slow_worker:ranks=201"], recording=table)
    run = laggard("export", "trace", tmp_path / "job", "--out", tmp_path / "trace.json")
    assert "--ranks chooses others" in run.stderr
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len({event["pid"] for event in events}) == 16
    assert any(e["name"] == "compute" and e["pid"] == 202 for e in events)


@pytest.mark.parametrize("seed", range(5))
def test_layers_never_hold_crossing_intervals(seed):
    random = np.random.default_rng(seed).integers
    track, start, length = random(3, size=80), random(100, size=80), random(40, size=80)
    order = np.lexsort((-length, start, track))
    track, start, end = track[order], start[order], (start + length)[order]
    layer = nested_layers(track, start, end, track > 0)
    for i in range(80):
        open_ones = [j for j in range(i) if track[j] == track[i] and end[j] > start[i]]
        taken = {layer[j] for j in open_ones if track[i] == 0 or end[j] < end[i]}
        assert layer[i] == min(set(range(81)) - taken)


def test_tables_hold_the_chosen_rows_of_one_job(tmp_path):
    for name in ("one", "other"):
        synth(tmp_path / name, ranks=4, steps=6, seed=len(name), recording=Recording(kind="csv"))
        resolve(tmp_path / name, job=name)
    run = laggard("export", "table", "one", "--steps", "2-3", "--ranks", "0,3")
    rows = pl.read_csv(run.bytes).select("job", "step", "rank").rows()
    assert sorted(rows) == [("one", step, rank) for step in (2, 3) for rank in (0, 3)]
    for wrong in (["--table", "steps; --"], ["--table", "ranks", "--steps", "1"]):
        assert laggard("export", "table", "one", *wrong).status == 2


def test_markdown_reads_back_as_the_same_text():
    odd = "</b><img src=x> [a](http://b) *c* _d_ `e` www.f.g @all #1 &amp; | \\"
    told = finding(hosts=[odd], evidence=["- x", "12. y", "# z"], sql="SELECT '\n```\n'")
    tokens = MarkdownIt("js-default").parse(diagnosis_markdown(diagnosis(told, warnings=[odd])))
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {part.type for line in inline for part in line} == {
        "text",
        "strong_open",
        "strong_close",
    }
    lines = ["".join(part.content for part in line) for line in inline]
    assert lines[0] == "run is straggling"
    assert {f"Note: {odd}", *told.evidence} <= set(lines)
    assert [token.content for token in tokens if token.type == "fence"] == [f"{told.sql}\n"]


def test_the_markdown_command_names_the_culprit():
    assert "\n## Rank 2" in laggard("export", "markdown", EXAMPLE).stdout


@pytest.mark.parametrize(
    "command",
    [f"{name} JOB" for name in ("diagnose", "whatif", "goodput", "ingest", "tails")]
    + ["compare JOB JOB", "step JOB 3", "doctor"]
    + [f"simulate {model}" for model in ("barrier", "pipeline", "hierarchical", "async", "ntp")],
)
def test_results_satisfy_their_schema(command, tmp_path):
    validator = pytest.importorskip("jsonschema").Draft202012Validator
    schema = laggard("export", "schema", command.split(" JOB")[0].replace(" ", "-")).json()
    validator.check_schema(schema)
    faults = ["slow_worker:ranks=1"]
    synth(tmp_path / "job", ranks=8, steps=8, layout=Layout(pipeline=2), faults=faults)
    words = [tmp_path / "job" if word == "JOB" else word for word in command.split()]
    validator(schema).validate(laggard(*words, "--format", "json").json())


def test_the_schema_refuses_a_verdict_that_does_not_exist():
    validator = pytest.importorskip("jsonschema").Draft202012Validator(export_schema())
    assert validator.is_valid(diagnosis(finding()).to_dict())
    assert not validator.is_valid(diagnosis(verdict="fine").to_dict())


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("skew", "skew"),
        ("bubbles", "bubbles --by stage"),
        ("bubbles", "bubbles --by rank,step,phase,label"),
        ("bubbles-gap", "bubbles --by gap --steps 4"),
        ("table-steps", "export"),
        ("table-findings", "export --table findings"),
        ("table-communicators", "export table --table communicators"),
        ("watch", "watch --once --state STATE"),
        ("jobs", "jobs"),
    ],
)
def test_rows_satisfy_a_schema_that_lists_every_column(name, command, tmp_path):
    validator = pytest.importorskip("jsonschema").Draft202012Validator
    schema = laggard("export", "schema", name).json()
    validator.check_schema(schema)
    resolve(EXAMPLE)
    words = [tmp_path / "state" if word == "STATE" else word for word in command.split()]
    rows = laggard(*words, *([] if name == "jobs" else [EXAMPLE]), "--format", "json").json()
    validator(schema).validate(rows)
    for column in rows[0]:
        assert not validator(schema).is_valid([rows[0] | {column: {"a": 1}}]), column


def test_a_suggested_command_is_code_in_a_ticket():
    text = diagnosis_markdown(diagnosis(finding(action="Run `laggard advise`, not `<b>`.")))
    assert "Run <code>laggard advise</code>, not `&lt;b&gt;`." in MarkdownIt().render(text)


def test_a_dash_is_standard_output_and_no_file_gets_a_misleading_suffix(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = synth(tmp_path / "job", ranks=2, steps=6, recording=Recording(kind="csv")).path
    assert laggard("export", "trace", job, "--out", "-").json()["traceEvents"]
    assert "HTML, not .md" in laggard("report", job, "--out", "ticket.md").stderr
    assert "export markdown" in laggard("export", job, "--out", "ticket.md").stderr
    assert not {"-", "ticket.md"} & {path.name for path in tmp_path.iterdir()}


def test_a_step_table_has_arrows_from_its_late_rank(tmp_path):
    rows = (f"0,{rank},10,{wait}" for rank, wait in enumerate([5, 1, 4]))
    (tmp_path / "t.csv").write_text("\n".join(["step,rank,step_time,wait_time", *rows]))
    run = laggard("export", "trace", tmp_path / "t.csv", "--out", "-")
    ends = [(e["ph"], e["pid"] - 1, round(e["ts"])) for e in run.json()["traceEvents"] if "id" in e]
    assert ends == [("s", 1, 9e6), ("s", 1, 9e6), ("f", 0, 9e6), ("f", 2, 9e6)]
    assert "warning" not in run.stderr
