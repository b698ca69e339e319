import gzip
import shutil

import numpy as np
import pytest

import laggard
from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.registry import reader_for
from laggard.readers.spans import Kind, Op
from laggard.readers.traces.xla.names import collective
from laggard.readers.traces.xla.xplane import read_profile
from laggard.timeline.rank import summarise
from support import jax_job
from support.fuzzing import outcomes
from support.xplanes import ORIGIN_NS, field, gpu_hosts, plane

SAMPLE = "traces/xplane-jax-mi300/tw003.xplane.pb"


def traces(path):
    file = InputFile(path)
    return list(reader_for(file).read(file, ReadContext()))


def saved(folder, content, name="a.xplane.pb"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content)
    return folder / name


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    pytest.importorskip("jax")
    folder = tmp_path_factory.mktemp("jax")
    jax_job.run(folder, late=1)
    return folder


@pytest.mark.parametrize("pattern", ["*", "*.gz"], ids=["all files", "only the JSON"])
def test_the_late_process_of_a_real_job(real, tmp_path, pattern):
    # The folders' order must not decide the ranks.
    for ours, theirs in (("z", "a"), ("y", "b")):
        for path in (real / theirs).glob(f"plugins/profile/*/{pattern}"):
            saved(tmp_path / "job" / ours, path.read_bytes(), path.name)
    result = laggard.diagnose(tmp_path / "job")
    assert (result.verdict, result.steps, result.coverage.world_size) == ("straggling", 14, 2)
    # What both processes sleep is a gap that no loader explains.
    [found] = result.findings
    assert (found.ranks, found.first_step) == ([1], 100)
    assert found.lost_fraction == pytest.approx(jax_job.DELAY_S / result.step_s, rel=0.25)
    assert not [text for text in result.coverage.warnings if "trace.json" in text]


def test_a_host_that_runs_ahead_still_needs_its_own_time_after_a_fix(tmp_path):
    pytest.importorskip("jax")
    jax_job.run(tmp_path / "job", late=1, blocks=False)
    result = laggard.diagnose(tmp_path / "job")
    assert result.findings[0].ranks == [1]
    assert 0.6 < result.findings[0].lost_fraction < 1.04 - jax_job.HOST_S / result.step_s


def test_a_real_job_with_two_devices_a_process_and_no_step_marks(tmp_path):
    pytest.importorskip("jax")
    jax_job.run(tmp_path / "job", late=0, marked=False, devices=2)
    result = laggard.diagnose(tmp_path / "job")
    assert (result.coverage.world_size, result.findings[0].ranks) == (4, [0, 1])


@pytest.mark.parametrize("source", ["cpu", "gpu"])
def test_decoding_agrees_with_jax(real, request, source):
    from jax.profiler import ProfileData

    path = (
        next(real.rglob("*.pb")) if source == "cpu" else request.getfixturevalue("samples") / SAMPLE
    )
    theirs = ProfileData.from_file(str(path))
    origin = dict(theirs.find_plane_with_name("Task Environment").stats)["profile_start_time"]
    expected = [
        (
            plane.name,
            line.name,
            event.name,
            int(event.start_ns),
            dict(event.stats).get("hlo_op", ""),
        )
        for plane in theirs.planes
        for line in plane.lines
        for event in line.events
    ]
    ours = read_profile(InputFile(path), ReadContext())
    events, texts = ours.events, ours.texts
    columns = events.line, events.name, events.start_ns - origin, events.instruction
    found = [
        (*ours.lines[line], texts[name], start, texts[op])
        for line, name, start, op in zip(*(column.tolist() for column in columns), strict=True)
    ]
    assert found == expected and len(found) > 500


def test_one_real_file_holds_eight_gpus(samples):
    found = traces(samples / SAMPLE)
    assert [(trace.host, trace.gpu) for trace in found] == [("tw003", gpu) for gpu in range(8)]
    for trace in found:
        kernels = trace.spans.kind == Kind.COMPUTE
        assert kernels.sum() == 25 and trace.wall_clock
        assert (trace.spans.launch_ns[kernels] > 10**18).all()
    result = laggard.diagnose(samples / SAMPLE)
    assert (result.steps, result.coverage.ranks_seen, result.findings) == (5, 8, [])


@pytest.mark.parametrize("named", [False, True])
def test_a_slow_gpu_among_two_hosts(tmp_path, named):
    """The later host's folder comes first, as each is named after its own start."""
    for index, content in enumerate(gpu_hosts()):
        top = tmp_path / "job" / (f"process_{1 - index}" if named else "")
        saved(
            top / f"plugins/profile/2026_01_01_00_00_0{9 - index}", content, f"n{index}.xplane.pb"
        )
    result = laggard.diagnose(tmp_path / "job")
    [found] = result.findings
    assert (found.cause, found.ranks, found.hosts) == ("slow_worker", [1 if named else 5], ["n1"])
    assert found.lost_fraction == pytest.approx(12 / 45.2, rel=0.1)
    assert any("state no ranks" in text for text in result.coverage.warnings) != named
    ops = laggard.sql("SELECT DISTINCT op FROM collectives")
    assert ops["op"].to_list() == ["all_reduce"]


def test_a_host_that_arrives_later_gets_ranks_of_its_own(tmp_path):
    for index, content in enumerate(gpu_hosts(steps=5)):
        laggard.ingest(saved(tmp_path, content, f"n{index}.xplane.pb"), job="run")
    places = laggard.sql("SELECT rank, host, gpu FROM ranks ORDER BY rank").rows()
    assert places == [(rank, f"n{rank // 4}", rank % 4) for rank in range(8)]


def test_a_tpus_loops_and_derived_lines_count_no_time_twice(tmp_path):
    operations = [
        ("%scan_body = f32[] while(%a)", 1000, 900, {}),
        ("%fusion.1 = f32[8] fusion(%all-reduce.2)", 1000, 300, {}),
        ("%all-gather-start.1 = f32[8] all-gather-start(%b)", 1300, 10, {}),
        ("%all-gather-done.1 = f32[8] all-gather-done(%c)", 1400, 500, {}),
    ]
    lines = {"XLA Ops": operations, "XLA Modules": [("jit_train_step(77)", 990, 920, {})]}
    calls = [("PjitFunction(train_step)", 600, 50, {}), ("$loop.py:7 main", 550, 2000, {})]
    content = plane("/device:TPU:2", lines) + plane("/host:CPU", {"python": calls})
    [trace] = traces(saved(tmp_path, content))
    spans = trace.spans
    busy = np.isin(spans.kind, (Kind.COMPUTE, Kind.COMMUNICATION))
    assert spans.duration_ns[busy].tolist() == [300, 500] and set(spans.launch_ns[busy]) == {600}
    assert trace.communications.op.tolist() == [Op.ALL_GATHER] and not trace.wall_clock
    assert "loop.py(7): main" in trace.strings


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("all-reduce.17", Op.ALL_REDUCE),
        ("psum_invariant.7", Op.ALL_REDUCE),
        ("reduce_scatter.3.clone", Op.REDUCE_SCATTER),
        ("collective-permute-done.2", Op.SEND_RECV),
        ("ragged-all-to-all", Op.ALL_TO_ALL),
        *((name, None) for name in ("reduce.4", "gather.1", "scatter", "broadcast.2", "sender")),
    ],
)
def test_collectives_by_their_instructions_names(name, op):
    assert (collective(name) or [None])[0] == op


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: content[: len(content) // 2], "damaged or cut off in the field at byte"),
        (lambda content: plane("/host:CPU", {"python": [("a", 600, 1, {})]}), "no device ran"),
        (
            lambda content: b"".join(
                [plane(f"/device:GPU:{n}", {"Stream #1": [("k", 600, 1, {})]}) for n in range(200)]
                + [plane("/host:CPU", {"python": [("a", 600, 1, {})] * 6000})]
            ),
            "too many host events",
        ),
        (lambda content: gzip.compress(content + bytes(2**26), 1), "expands over 50 times"),
        (
            lambda content: gzip.compress(content + field(1, field(3, b'"\0' * 10**6))),
            "1,000,000 records",
        ),
    ],
)
def test_unusable_profiles_are_refused(tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        traces(saved(tmp_path, change(gpu_hosts(1, 1, steps=2)[0])))


def test_what_the_profiler_reported_is_passed_on(tmp_path):
    path = saved(tmp_path, gpu_hosts(1, 2, steps=2)[0] + field(3, "dropped 7 events"))
    context = ReadContext()
    profile = read_profile(InputFile(path), context)
    assert "dropped 7 events" in context.warnings[0] and profile.events.start_ns.min() > ORIGIN_NS


@pytest.mark.parametrize("source", ["gpu", "*.pb", "*.gz"])
def test_fuzzed_profiles_are_read_or_refused(request, tmp_path, source):
    content = gpu_hosts(1, 2, steps=3, layers=2)[0]
    if source != "gpu":
        path = shutil.copy(next(request.getfixturevalue("real").rglob(source)), tmp_path)
        content = InputFile(tmp_path / path).read_bytes()
    whole = lambda found: [summarise(trace) for trace in found]  # noqa: E731
    for timelines, _ in outcomes(tmp_path / "fuzzed", content, 150, whole):
        assert timelines
