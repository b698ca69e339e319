"""The byte scanner against Python's json, and on files that are odd, cut or damaged."""

import gzip
import json
import random
from decimal import ROUND_HALF_UP, Decimal, localcontext

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from laggard import limits
from laggard.errors import InputError
from laggard.kernels.parsing.json_tokens import NOT_A_NUMBER, scaled_decimal
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.spans import Kind
from laggard.readers.traces import event_stream
from laggard.readers.traces.json_trace import read_json_trace
from support.chrome_events import (
    kinds,
    label,
    launched,
    names,
    read_content,
    span,
    timed_names,
    trace_text,
)

THREE = [span(f"aten::op{n}", 10 * n, 5, args={"Input Dims": [[n, 2], []]}) for n in range(3)]
EXPECTED = [(f"aten::op{n}", 10_000 * n, 5000) for n in range(3)]

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=40)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
arguments = st.dictionaries(
    st.sampled_from(["ts", "name", "args", "ph"]) | st.text(), values, max_size=3
)
events = st.builds(
    lambda phase, name, ts, dur, args: span(name, ts, dur) | {"ph": phase, "args": args},
    st.sampled_from("XXXsfC"),
    st.text(max_size=80),
    st.integers(0, 10**9),
    st.integers(0, 10**6),
    arguments,
).flatmap(lambda event: st.permutations(list(event.items())).map(dict))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    st.lists(events, max_size=6),
    st.sampled_from([None, 0, 2, 45, "\t"]),
    st.sampled_from([(",", ":"), (", ", ": "), (" ,\r\n", "  :  ")]),
    st.booleans(),
    st.sampled_from([7, 100, 2**19]),
)
def test_any_valid_json_reads_as_json_does(
    tmp_path_factory, listed, indent, separators, escaped, block
):
    listed = [span("first", 0, 1), *listed, *listed]
    text = json.dumps(
        {"traceEvents": listed}, indent=indent, separators=separators, ensure_ascii=escaped
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(event_stream, "_BLOCK_BYTES", block)
        [trace], warnings = read_content(tmp_path_factory.mktemp("json"), text)
    spans = [event for event in json.loads(text)["traceEvents"] if event["ph"] == "X"]
    assert timed_names(trace) == [(e["name"], e["ts"] * 1000, e["dur"] * 1000) for e in spans]
    assert warnings == []


def parse_microseconds(token):
    text = np.frombuffer(bytearray(token.encode() + bytes(64)), np.uint8)
    return scaled_decimal(text, 0, len(token), 3)


def test_numbers_are_exact_in_any_spelling():
    rng = random.Random(0)
    for _ in range(5000):
        whole, fraction = ("".join(rng.choices("00123456789", k=rng.randint(1, 22))) for _ in "ab")
        exponent = rng.choice(["", "", f"e{rng.randint(-30, 20)}", f"E+{rng.randint(0, 20)}"])
        token = rng.choice(["", "-"]) + whole + rng.choice(["", f".{fraction}"]) + exponent
        with localcontext(prec=100):
            exact = int((Decimal(token) * 1000).to_integral_value(ROUND_HALF_UP))
        if abs(exact) < 2**63 - 10:
            assert parse_microseconds(token) == exact, token
        elif abs(exact) >= 2**63:
            assert parse_microseconds(token) == NOT_A_NUMBER, token


@pytest.mark.parametrize(
    "token",
    ["NaN", "-Infinity", "null", "-", ".", "1e", "1.2.3", "0x10", "1e999999999", '""', "[1]"],
)
def test_what_is_not_a_number(token):
    assert parse_microseconds(token) == NOT_A_NUMBER


def test_base_time_after_the_events_is_added_exactly(tmp_path):
    text = """{"traceEvents": [{"ph": "X", "cat": "cpu_op", "name": "a", "pid": 1, "tid": 1,
        "ts": 4458676524595.135, "dur": "2.5e-3"}],
        "distributedInfo": {"rank": 5.0}, "baseTimeNanoseconds": 1711964646000000001}"""
    [trace], _ = read_content(tmp_path, text)
    assert timed_names(trace) == [("a", 1716423322524595136, 3)]
    assert (trace.rank, trace.wall_clock) == (5, True)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: gzip.compress(text[:99].encode()) + gzip.compress(text[99:].encode()),
        lambda text: zstandard.compress(text.encode("utf-16")),
        lambda text: text.encode() + bytes(5000),
    ],
)
def test_the_way_it_was_saved_makes_no_difference(tmp_path, save):
    [trace], warnings = read_content(tmp_path, save(json.dumps({"traceEvents": THREE}, indent=1)))
    assert (timed_names(trace), warnings) == (EXPECTED, [])


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (b'say "hi"', 'say "hi"'),
        (b'f("a", "b")', 'f("a", "b")'),
        (b'one " quote', 'one " quote'),
        (b'{"k"} x', '{"k"} x'),
        (b"C:\\path\\", "C:\\path\\"),
        (b"bad \xff\xfe", "bad \ufffd\ufffd"),
        (b"tab\tnul\0line\n", "tab\tnul\0line\n"),
        (b"half \\ud83d", "half ?"),
    ],
)
def test_names_that_break_json(tmp_path, written, read):
    [trace], warnings = read_content(
        tmp_path, trace_text(THREE).encode().replace(b"aten::op1", written)
    )
    assert (names(trace), warnings) == (["aten::op0", read, "aten::op2"], [])


def test_a_key_without_a_value_and_a_trailing_comma(tmp_path):
    text = trace_text(THREE).replace('"args": {', '"args": {"Process Group Description": , ')
    [trace], _ = read_content(tmp_path, text.replace("}}]", "}},]"))
    assert timed_names(trace) == EXPECTED


@pytest.mark.parametrize("tail", [b"", bytes(300)])
def test_a_cut_at_any_byte_keeps_the_whole_events(tmp_path, tail):
    text = trace_text(THREE, distributedInfo={"rank": 4})
    ends = [text.index(json.dumps(event)) + len(json.dumps(event)) for event in THREE]
    for cut in range(ends[0], len(text)):
        [trace], [warning] = read_content(tmp_path, text[:cut].encode() + tail)
        assert timed_names(trace) == EXPECTED[: sum(end <= cut for end in ends)]
        assert (trace.truncated, trace.rank, "cut off" in warning) == (True, 4, True)


def test_cut_gzip_keeps_its_first_events(tmp_path):
    packed = gzip.compress(trace_text([span(f"op{n}", n, 1) for n in range(5000)]).encode())
    [trace], _ = read_content(tmp_path, packed[: len(packed) // 2])
    assert trace.truncated
    assert 2000 < len(names(trace)) < 3000
    assert names(trace) == [f"op{n}" for n in range(len(names(trace)))]


def test_a_base_time_cut_short_is_not_used(tmp_path):
    text = json.dumps({"traceEvents": THREE, "baseTimeNanoseconds": 1711964646000000000})
    [trace], _ = read_content(tmp_path, text[:-4])
    assert (timed_names(trace), trace.wall_clock) == (EXPECTED, False)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"ts": 10,', '"ts": 10 garbage'),
        ('"ts": 10,', '"ts": 10, "ts": 11,'),
        ('"ts": 10,', '"ts": 10,\0\0\0\0'),
        ("[[1, 2], []]", "[[[[[1, 2], []]"),
        ("[[1, 2], []]}}", "[[1, 2], []]}}]"),
        ("[[1, 2], []]", "[" * 300 + "]" * 300),
    ],
)
def test_damage_in_the_middle_is_refused(tmp_path, old, new):
    with pytest.raises(InputError, match="damage"):
        read_content(tmp_path, trace_text(THREE).replace(old, new))


def test_joined_files_are_refused(tmp_path):
    with pytest.raises(InputError, match="two traces"):
        read_content(tmp_path, trace_text(THREE) * 2)


def test_limits(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="rank 1000000000000 is over the limit"):
        read_content(tmp_path, trace_text(THREE, distributedInfo={"rank": 10**12}))
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 2**20)
    with pytest.raises(InputError, match="over the limit of 1 MiB"):
        read_content(tmp_path, trace_text([span("x" * 2**22, 0, 1)]))


def test_a_trace_without_spans_is_refused(tmp_path):
    with pytest.raises(InputError, match="no complete span"):
        read_content(tmp_path, trace_text([]))


@pytest.mark.parametrize("duration", [-5, float("nan"), None, 1e18, 1e11, "soon"])
def test_impossible_durations_are_counted_and_made_harmless(tmp_path, duration):
    [trace], [warning] = read_content(
        tmp_path, trace_text([*THREE, label("gloo:barrier", 40, duration)])
    )
    assert "1 span with a missing, negative or absurd time" in warning
    assert timed_names(trace)[-1] == ("gloo:barrier", 40_000, 0)
    assert kinds(trace) == {Kind.COMPUTE: 3, Kind.OTHER: 1}


def test_a_start_at_zero_does_not_stretch_the_recording(tmp_path):
    listed = [span("aten::mm", ts, 1) for ts in (0, 1_700_000_000_000_000, 1_700_000_000_000_002)]
    [trace], [_] = read_content(tmp_path, trace_text(listed))
    assert np.ptp(trace.spans.start_ns) == 2000


def test_events_without_a_start_or_phase_are_counted(tmp_path):
    listed = [*THREE, span("late", float("nan"), 1), {"name": "phaseless", "ts": 1}]
    [trace], [warning] = read_content(tmp_path, trace_text(listed))
    assert timed_names(trace) == EXPECTED
    assert "2 events with no usable phase or start time" in warning


def test_many_distinct_names_and_a_header_beyond_the_sniffed_head(tmp_path):
    listed = [span(f"operator number {n}", n, 1) for n in range(20_000)]
    group = {"pg_name": "0", "pg_size": 30_000, "ranks": list(range(30_000))}
    [trace], _ = read_content(tmp_path, trace_text(listed, distributedInfo={"pg_config": [group]}))
    assert names(trace) == [event["name"] for event in listed]
    assert trace.groups[0].ranks == tuple(range(30_000))


def mutate(data, rng):
    pieces = [
        b'"',
        b"\\",
        b"{",
        b"}",
        b"[",
        b"]",
        b",",
        b":",
        b"\0",
        b"-",
        b"9" * 19,
        b"null",
        b"[]",
    ]
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 1, 8])] = rng.choice([*pieces, rng.randbytes(1), b""])
    return bytes(data)


def scramble(value, rng):
    """The same structure, with a few values of the wrong type or size."""
    if rng.random() < 0.03:
        return rng.choice(
            [None, -1, 0, 2**31, 10**17, 10**30, 1.5, "", "x", "[1, ...", [], {}, [[[]]], True]
        )
    if isinstance(value, dict):
        return {key: scramble(item, rng) for key, item in value.items()}
    return [scramble(item, rng) for item in value] if isinstance(value, list) else value


def test_fuzzed_traces_are_read_or_refused(tmp_path):
    described = {"Collective name": "send", "In msg nelems": 4, "dtype": "Float", "Seq": 1}
    described |= {"Process Group Name": "1", "Process Group Ranks": "[0, 2, ...]", "Group size": 4}
    kineto = [
        label("ProfilerStep#1", 0, 90),
        label("nccl:send 0->1", 1, 9, args={"Input Dims": [[4]], "Input type": ["float"]}),
        span("c10d::send", 30, 2, args={"Concrete Inputs": ["", "", "1", "0"]}),
        label("gloo:send", 31, 5),
        *launched("ncclDevKernel_SendRecv", 20, 1, launch_ts=3, args=described),
        *launched("gemm", 40, 2, launch_ts=12),
        *THREE,
    ]
    plain = [
        {"ph": phase, "name": name, "ts": ts, "pid": pid, "args": {"iteration": 0, "rank": pid}}
        for pid in (0, 1)
        for ts, (phase, name) in enumerate(
            zip("iBEBEi", ["step begin", *"aa", "recv", "", "step end"], strict=True)
        )
    ]
    group = {"pg_name": "0", "pg_size": 2, "ranks": [0, 1]}
    info = {"rank": 0, "world_size": 2, "pg_config": [group]}
    seeds = [{"distributedInfo": info, "traceEvents": kineto, "baseTimeNanoseconds": 10**18}, plain]
    rng, path, outcomes = random.Random(1), tmp_path / "fuzzed.json", set()
    for turn in range(1200):
        seed = rng.choice(seeds)
        data = json.dumps(scramble(seed, rng)).encode()
        path.write_bytes(mutate(data, rng) if turn % 2 else data)
        try:
            traces = list(read_json_trace(InputFile(path), ReadContext()))
        except InputError:
            outcomes.add("refused")
            continue
        outcomes.add("read")
        for trace in traces:
            assert (trace.spans.duration_ns >= 0).all()
            assert len(trace.communications.span) == kinds(trace)[Kind.COMMUNICATION]
            assert all(text.encode() is not None for text in trace.strings)
    assert outcomes == {"read", "refused"}
