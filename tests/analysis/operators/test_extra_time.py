"""The operator and the line that hold a rank's extra time."""

import json

import numpy as np
import pytest

import laggard
from laggard.analysis.operators import extra_frames, extra_host_operators
from laggard.readers.traces.python_frames import user_frame
from support.barrier_tables import barrier_table
from support.chrome_events import label, read_one, span
from support.cli import laggard as run
from support.lockstep import noisy_work, write_lockstep
from support.synthetic import load, spans
from support.trace_edits import rewrite, stored

STEPS = np.arange(6)
EVEN = noisy_work(6, 4, noise=0.001)
ONE_LATE = EVEN + np.array([0, 30, 0, 0])


def frame(name, start, length, tid=1):
    return span(name, start, length, "python_function", tid)


def with_stacks(pause_us):
    """The forward kernel is launched from `forward`; rank 1 may first pause in `dump`."""

    def add(rank, events):
        steps = [e for e in events if "Step" in e["name"]]
        begins, length = (
            steps[0]["ts"] - 9,
            steps[-1]["ts"] + steps[-1]["dur"] - steps[0]["ts"] + 18,
        )
        events.append(frame("train.py(90): main", begins, length))
        events.append(frame(f"logger.py({rank}): poll", begins + 1, length - 2, tid=2))
        kernels = [e for e in events if e["name"] == "forward_gemm"]
        for step, kernel in zip(steps, kernels, strict=True):
            events.append(frame("model.py(12): forward", step["ts"] - 1, 1.5))
            events.append(
                frame("train.py(70): wait_for_loss", step["ts"] + 40_000, step["dur"] - 40_009)
            )
            if rank == 1 and pause_us:
                kernel |= {"ts": kernel["ts"] + pause_us, "dur": kernel["dur"] - pause_us}
                at = step["ts"] + 10
                events.append(frame("utils/debug.py(27): dump", at, pause_us - 10))
                events.append(frame("torch/_tensor.py(5): tolist", at + 1, pause_us - 12))
                events.append(frame("<built-in method tolist>", at + 2, pause_us - 14))
                events.append(span("aten::_to_copy", at + 3, pause_us - 16))

    return add


def test_a_stall_is_traced_to_the_users_function_and_its_operator(tmp_path):
    job = stored(rewrite(write_lockstep(tmp_path / "t", ONE_LATE), with_stacks(30_000)))

    first, *_ = extra_frames(job, [1], [0, 2, 3], STEPS, STEPS)
    [operator] = extra_host_operators(job, [1], [0, 2, 3], STEPS, STEPS)

    assert (first.function, first.file, first.line) == ("dump", "utils/debug.py", 27)
    assert (operator.name, operator.ratio) == ("aten::_to_copy", None)
    assert [first.extra_ns, operator.extra_ns] == pytest.approx([30e6, 30e6], rel=0.01)


def test_waiting_for_a_peer_is_no_extra_time(tmp_path):
    job = stored(rewrite(write_lockstep(tmp_path / "t", ONE_LATE), with_stacks(0)))
    assert extra_frames(job, [0], [1], STEPS, STEPS) == []


def test_a_slow_kernel_is_traced_to_the_function_that_launched_it(tmp_path):
    job = stored(rewrite(write_lockstep(tmp_path / "t", ONE_LATE), with_stacks(0)))

    found = extra_frames(job, [1], [0, 2, 3], STEPS, STEPS)

    assert {frame.function: frame.extra_ns for frame in found} == pytest.approx(
        {"forward": 10e6, "main": 20e6}, rel=0.02
    )
    assert extra_host_operators(job, [1], [0, 2, 3], STEPS, STEPS) == []


def test_without_stacks_or_peers_nothing_is_named(tmp_path):
    plain = stored(write_lockstep(tmp_path / "plain", ONE_LATE))
    table = stored(barrier_table(tmp_path / "t.parquet", compute=ONE_LATE))
    job = stored(rewrite(write_lockstep(tmp_path / "t", ONE_LATE), with_stacks(30_000)))
    for source, peers in ((plain, [0]), (table, [0]), (job, [])):
        assert extra_frames(source, [1], peers, STEPS, STEPS) == []


@pytest.mark.parametrize(
    ("name", "is_users"),
    [
        ("train.py(27): <lambda>", True),
        ("/home/a/torch/train.py(3): step", True),
        ("megatron/core/transformer/attention.py(40): forward", True),
        ("torch/nn/modules/module.py(1782): _call_impl", False),
        ("/opt/lib/python3.11/site-packages/numpy/lib/npyio.py(9): save", False),
        ("threading.py(320): wait", False),
        ("<frozen runpy>(291): run_path", False),
        ("<built-in function sleep>", False),
        ("nn.Module: Block_0", False),
    ],
)
def test_library_code_is_told_from_the_users(name, is_users):
    assert (user_frame(name) is not None) == is_users


def test_a_custom_operator_on_the_cpu_keeps_its_name_and_shape(tmp_path):
    events = [
        label("ProfilerStep#0", 0, 100),
        span("GeneratedBackwardFor_lab_flash_attn_default", 1, 90),
        span("lab::flash_attn", 2, 80, args={"Input Dims": [[4, 16]]}),
        span("aten::mm", 3, 10),
    ]
    read_one(tmp_path, events, distributedInfo={"rank": 0})
    kernels = stored(tmp_path / "trace.json").read("kernels", ["name", "shape", "total_ns"])
    assert kernels.rows() == [("lab::flash_attn", "[[4,16]]", 80_000)]


def test_copies_and_gpu_models_are_stored(tmp_path):
    truth = laggard.synth(tmp_path / "t", ranks=2, steps=2)
    for rank, path in enumerate(sorted((tmp_path / "t").glob("*.json"))):
        devices = [{"id": gpu, "name": f"GPU {gpu} of {rank}"} for gpu in (1, 0)]
        path.write_text(json.dumps(json.loads(path.read_text()) | {"deviceProperties": devices}))

    job = stored(truth.path)

    assert job.read("ranks")["gpu_model"].to_list() == ["GPU 0 of 0", "GPU 1 of 1"]
    written = [
        (rank, event["name"], str(event["args"]["bytes"]), round(event["dur"] * 1000))
        for rank, trace in load(truth).items()
        for event in spans(trace, "gpu_memcpy")
    ]
    copies = job.read("copies", ["rank", "name", "shape", "total_ns"]).rows()
    assert (len(copies), sorted(copies)) == (4, sorted(written))


def test_compare_lists_the_operators_that_changed(tmp_path):
    def faster(rank, events):
        for event in events:
            if event["name"] == "backward_gemm" and rank == 2:
                event["dur"] -= 20_000
            event["name"] = event["name"].replace("forward_gemm", "fused_forward")

    before = write_lockstep(tmp_path / "before", EVEN)
    after = rewrite(write_lockstep(tmp_path / "after", EVEN), faster)
    again = write_lockstep(tmp_path / "again", noisy_work(6, 4, seed=1))

    changes = {change.name: change for change in laggard.compare(before, after).operators}

    assert (changes["forward_gemm"].ratio, changes["fused_forward"].ratio) == (0, None)
    backward = changes["backward_gemm"]
    assert (backward.rank, backward.before_calls, backward.after_calls) == (2, 1, 1)
    assert [backward.change_s, backward.rank_change_s] == pytest.approx([-0.005, -0.02])
    assert laggard.compare(before, again).operators == []
    assert "fused_forward" in run("compare", before, after, "--format", "table").stdout


def test_compare_leaves_out_steps_with_lost_records_and_sees_no_change(tmp_path):
    def keep(rank, step, event):
        return step < 3 or event["cat"] != "kernel"

    whole = write_lockstep(tmp_path / "whole", EVEN)
    result = laggard.compare(whole, write_lockstep(tmp_path / "lost", EVEN, keep=keep))

    moved = {shift.activity: shift.change_s for shift in result.moved}
    assert max(map(abs, moved.values())) < 1e-4
    assert (result.verdict, result.operators) == ("no_clear_change", [])
    assert "3 of the 6 steps of lost are left out" in result.warnings[0]


def test_step_times_alone_are_unmeasured(tmp_path):
    path = tmp_path / "t.csv"
    rows = [f"{rank},{step},0.5" for rank in range(2) for step in range(9)]
    path.write_text("\n".join(["rank,step,step_time", *rows]))
    assert [shift.activity for shift in laggard.compare(path, path).moved] == ["unmeasured"]
