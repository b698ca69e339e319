"""Generated traces obey what real ones must."""

from collections import defaultdict
from itertools import pairwise

import pytest

from laggard.api.synth import Layout, Noise, synth
from support.synthetic import LAYOUTS, QUIET, collectives, compute_us, end, load, spans, transfers

# Times near 1e12 microseconds lose their last digit as floats.
SLACK = 0.002


@pytest.fixture(scope="module", params=LAYOUTS)
def job(request, tmp_path_factory):
    truth = synth(
        tmp_path_factory.mktemp("physics") / "job",
        ranks=16,
        steps=3,
        layout=LAYOUTS[request.param],
        faults=["slow_worker:ranks=5", "gc_pause:every=2", "checkpoint:every=2"],
        noise=Noise(slow_first_step=1),
        run_ahead=request.param in ("fsdp", "interleaved"),
    )
    return truth, load(truth)


def test_device_work_follows_its_launch_and_keeps_its_stream_to_itself(job):
    for trace in job[1].values():
        launches = {event["args"]["correlation"]: event for event in spans(trace, "cuda_runtime")}
        streams = defaultdict(list)
        for event in spans(trace, "kernel"):
            assert event["ts"] >= end(launches[event["args"]["correlation"]])
            streams[event["tid"]].append(event)
        assert len(streams) > 1
        for stream in streams.values():
            assert all(end(a) <= b["ts"] + SLACK for a, b in pairwise(stream))


def test_host_spans_nest(job):
    trace = job[1][5]
    threads = defaultdict(list)
    for event in spans(trace):
        if event["cat"] in ("cpu_op", "user_annotation", "cuda_runtime", "python_function"):
            open_spans = threads[event["tid"]]
            open_spans[:] = [outer for outer in open_spans if end(outer) > event["ts"] + SLACK]
            assert all(end(event) <= end(outer) + SLACK for outer in open_spans)
            open_spans.append(event)
    assert len(threads) == 2


def test_collectives_end_together_after_all_their_members_start(job):
    truth, traces = job
    groups = {group.name: group.ranks for group in truth.groups}
    matched = collectives(traces)
    assert matched
    for (name, _), members in matched.items():
        assert sorted(members) == groups[name]
        ends = [end(event) for event in members.values()]
        assert max(ends) - min(ends) < 5
        assert min(ends) > max(event["ts"] for event in members.values())


def test_a_send_ends_with_its_receive_on_the_next_stage(job):
    truth, traces = job
    layout, pairs = truth.job.layout, transfers(traces)
    per_step = 2 * layout.microbatches * (layout.pipeline * layout.chunks - 1)
    assert len(pairs) == 3 * per_step * truth.job.stage_width
    for sender, receiver, send, receive in pairs:
        assert truth.replicas[sender] == truth.replicas[receiver]
        assert end(receive) == pytest.approx(end(send), abs=3)
        assert end(send) > max(send["ts"], receive["ts"])


def test_headers_and_step_spans_agree_with_the_truth(job):
    truth, traces = job
    lengths = []
    for rank, trace in traces.items():
        listed = {each["pg_name"]: each["ranks"] for each in trace["distributedInfo"]["pg_config"]}
        assert listed == {group.name: group.ranks for group in truth.groups if rank in group.ranks}
        assert trace["host_name"] == truth.hosts[rank] == f"gpu-000{rank // 8}"
        lengths += [event["dur"] for event in spans(trace, name="ProfilerStep#")]
    assert sum(lengths) / 48 == pytest.approx(truth.step_s * 1e6)


def test_groups_follow_megatrons_order(tmp_path):
    truth = synth(
        tmp_path / "job", ranks=16, steps=1, layout=Layout(tensor=2, pipeline=2, expert=2)
    )
    assert {group.description: group.ranks for group in truth.groups if 9 in group.ranks} == {
        "default_pg": list(range(16)),
        "TENSOR_MODEL_PARALLEL_GROUP": [8, 9],
        "DATA_PARALLEL_GROUP": [9, 11, 13, 15],
        "EXPERT_MODEL_PARALLEL_GROUP": [9, 11],
        "EXPERT_DATA_PARALLEL_GROUP": [9, 13],
        "PIPELINE_MODEL_PARALLEL_GROUP": [1, 9],
    }


@pytest.mark.parametrize("chunks", [1, 2])
def test_a_pipeline_has_its_schedules_bubble(tmp_path, chunks):
    layout = Layout(pipeline=4, chunks=chunks, microbatches=8)
    truth = synth(tmp_path / "job", ranks=4, steps=4, layout=layout, noise=QUIET, compute_ms=1000)
    # The optimizer takes 4%, and sends and loading a little more.
    least = 1 + 3 / (8 * chunks) + 0.04
    assert least < truth.step_s < least + 0.09


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_most_data_parallel_communication_is_hidden(tmp_path, name):
    truth = synth(tmp_path / "job", steps=2, layout=LAYOUTS[name], noise=QUIET)
    trace = load(truth)[0]
    communication = sum(event["dur"] for event in spans(trace, "kernel", "nccl"))
    assert 0 < 2e6 * truth.step_s - compute_us(trace) < 0.4 * communication


@pytest.mark.parametrize("run_ahead", [False, True])
def test_kernels_outlast_their_steps_span_only_if_the_host_runs_ahead(tmp_path, run_ahead):
    trace = load(synth(tmp_path / "job", steps=3, run_ahead=run_ahead))[0]
    last_step, last_kernel = spans(trace, name="ProfilerStep")[-1], spans(trace, "kernel")[-1]
    assert (last_kernel["ts"] > end(last_step)) == run_ahead


def test_victims_of_a_late_rank_have_the_slowest_kernels(tmp_path):
    noise = Noise(jitter=0, gpu_spread=0, drift=0, overlap_slowdown=0.3)
    traces = load(synth(tmp_path / "job", steps=3, faults=["data_loading:ranks=2"], noise=noise))
    assert compute_us(traces[0]) > 1.05 * compute_us(traces[2])


def test_noise_is_heavy_tailed_and_gpus_differ_a_little(tmp_path):
    traces = load(synth(tmp_path / "job", ranks=32, steps=12, noise=Noise(overlap_slowdown=0)))
    times = sorted(e["dur"] for trace in traces.values() for e in spans(trace, "kernel", "fwd"))
    median, quartile = times[len(times) // 2], times[len(times) * 3 // 4]
    assert times[-1] - median > 8 * (quartile - median)
    totals = [compute_us(trace) for trace in traces.values()]
    assert 1.008 < max(totals) / min(totals) < 1.03
