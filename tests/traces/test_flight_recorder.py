import json
import os
import pickle
import random

import pytest

from laggard.analysis.diagnosis.hang.dumps import diagnose_hang
from laggard.api.targets import resolve
from laggard.errors import InputError
from laggard.readers.base import ReadContext
from laggard.readers.files import InputFile
from laggard.readers.traces.flight_recorder import read_flight_dump
from support.chrome_events import read_content
from support.health_files import dump, entry, history, write_dumps

WORLD = {"0": [0, 1, 2, 3]}
PAIRS = WORLD | {"1": [0, 1], "2": [2, 3]}
STUCK, ABSENT = history(9, 10), history(9, 9)
RUNNING = [*ABSENT, entry(10, state="started")]
both_forms = pytest.mark.parametrize("only_pending", [False, True])


def outcome(target, **options):
    diagnosis = diagnose_hang(resolve(target, **options))
    return diagnosis.verdict, [rank for finding in diagnosis.findings for rank in finding.ranks]


@pytest.mark.parametrize(
    ("case", "culprits"), [("gpu_error_1st", [12, 14]), ("lock_gil_1st", [9, 14])]
)
def test_real_hangs_with_and_without_the_culprits_dumps(samples, case, culprits):
    paths = [samples / "traces" / "fr-nvrx-16rank" / case / f"_dump_{rank}" for rank in range(16)]
    first, second = (paths[rank] for rank in culprits)
    assert outcome([p for p in paths if p not in (first, second)], job="run") == ("hung", [])
    assert outcome(first, job="run") == ("hung", culprits[:1])
    assert outcome(second, job="run") == ("hung", culprits)


@both_forms
@pytest.mark.parametrize("as_json", [False, True])
def test_a_rank_that_never_entered(tmp_path, only_pending, as_json):
    entries = {0: STUCK, 1: STUCK, 2: ABSENT, 3: STUCK}
    job = resolve(
        write_dumps(tmp_path / "run", entries, WORLD, only_pending=only_pending, as_json=as_json)
    )
    diagnosis = diagnose_hang(job)
    [finding] = diagnosis.findings
    assert (diagnosis.verdict, finding.cause, finding.ranks) == ("hung", "hang", [2])
    assert (diagnosis.slowdown, finding.lost_fraction) == (None, None)
    waiting = job.lake.sql(finding.sql).select("rank", "first_pending")
    assert waiting.rows() == [(0, 10), (1, 10), (3, 10)]


@both_forms
@pytest.mark.parametrize(
    ("entries", "groups", "expected"),
    [
        pytest.param(
            [STUCK, STUCK, [*ABSENT, entry(1, group="2")], ABSENT],
            PAIRS,
            ("hung", [3]),
            id="a rank held up elsewhere is a victim",
        ),
        pytest.param(
            [history(7, 12), history(12, 12), history(12, 12), history(12, 12)],
            WORLD,
            ("hung", [0]),
            id="a stopped device, with idle peers ahead",
        ),
        pytest.param([RUNNING, RUNNING, STUCK, RUNNING], WORLD, ("hung", [2]), id="never started"),
        pytest.param(
            [RUNNING, RUNNING, *[[*ABSENT, entry(1, group="2", state="started"), entry(10)]] * 2],
            PAIRS,
            ("hung", []),
            id="not started, being in another collective",
        ),
        pytest.param([STUCK] * 4, WORLD, ("hung", []), id="everyone entered"),
        pytest.param(
            [STUCK, STUCK, STUCK, history(10, 11)], WORLD, ("hung", []), id="one got through"
        ),
        pytest.param([ABSENT] * 4, WORLD, ("inconclusive", []), id="nothing pending"),
        pytest.param(
            [history(9, 10), history(11, 12), history(11, 12), history(30, 31)],
            WORLD,
            ("inconclusive", []),
            id="dumps of a running job",
        ),
        pytest.param(
            [STUCK, STUCK, None, STUCK], WORLD, ("hung", []), id="the culprit left no dump"
        ),
        pytest.param([STUCK, None, None, None], WORLD, ("inconclusive", []), id="one dump"),
        pytest.param(
            [STUCK, [*ABSENT, entry(10, "all_gather")], STUCK, STUCK],
            WORLD,
            ("hung", [1]),
            id="another operation",
        ),
        pytest.param(
            [STUCK, STUCK, STUCK, [*ABSENT, entry(10, size=7)]],
            WORLD,
            ("hung", [3]),
            id="another size",
        ),
        pytest.param(
            [history(10, 10, op="broadcast"), history(9, 10, op="broadcast"), None, None],
            WORLD,
            ("hung", []),
            id="a root finishes first",
        ),
        pytest.param(
            [
                [entry(5, "recv 0<-1")],
                [entry(9, "recv 1<-2")],
                [entry(2, "send 2->1", done=True)],
                [],
            ],
            WORLD,
            ("hung", [2]),
            id="a chain of receives",
        ),
        pytest.param(
            [
                [entry(1, "send 0->1"), entry(1, "coalesced", done=True), entry(2, "coalesced")],
                [],
                [],
                [],
            ],
            WORLD,
            ("hung", []),
            id="a send in a finished batch",
        ),
    ],
)
def test_who_is_blamed(tmp_path, entries, groups, expected, only_pending):
    by_rank = {rank: own for rank, own in enumerate(entries) if own is not None}
    assert (
        outcome(write_dumps(tmp_path / "run", by_rank, groups, only_pending=only_pending))
        == expected
    )


def test_a_timed_out_entry_is_pending_though_retired(tmp_path):
    timed_out = [*ABSENT, entry(10, retired=True)]
    entries = {0: timed_out, 1: ABSENT, 2: timed_out, 3: timed_out}
    assert outcome(write_dumps(tmp_path / "run", entries, WORLD)) == ("hung", [1])


def test_gloo_lists_no_groups_and_only_retires_its_entries(tmp_path):
    def entries(count):
        changes = {"profiling_name": "gloo:all_reduce"}
        return [entry(seq, retired=seq < 3, **changes) for seq in range(1, count + 1)]

    folder = write_dumps(tmp_path / "run", {0: entries(3), 1: entries(2), 2: entries(3)}, {})
    assert outcome(folder) == ("hung", [1])


def test_a_newer_dump_replaces_a_ranks_older_one(tmp_path):
    first = write_dumps(tmp_path / "first", {0: STUCK, 1: STUCK, 2: ABSENT, 3: STUCK}, WORLD)
    assert outcome(first, job="run") == ("hung", [2])
    assert outcome(write_dumps(tmp_path / "new", {2: STUCK}, WORLD), job="run") == ("hung", [])
    job = resolve(write_dumps(tmp_path / "old", {2: history(3, 3)}, WORLD), job="run")
    assert job.read("flight_records")["rank"].value_counts()["count"].to_list() == [10] * 4
    assert "rank 2 has several dumps" in job.info.warnings[0]


@pytest.mark.parametrize(
    ("entries", "groups"), [({2: []}, WORLD), ({5: STUCK}, {"0": list(range(8))})]
)
def test_dumps_of_two_jobs_are_not_mixed(tmp_path, entries, groups):
    first = write_dumps(tmp_path / "first", dict.fromkeys(range(4), STUCK), WORLD)
    with pytest.raises(InputError, match="dumps of two jobs"):
        resolve([first, write_dumps(tmp_path / "second", entries, groups)])


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_values_and_the_rank_that_the_groups_leave(tmp_path, protocol):
    content = dump([entry(4, "send 0->1", group="1", size=6)], {"1": [5, 9], "2": [4, 5]})
    [read], _ = read_content(tmp_path, pickle.dumps(content, protocol), "trace_1")
    assert read.rank == 5
    assert read.records.select("comm", "seq", "op", "peer", "bytes", "pending").rows() == [
        ("1", 4, "send", 9, 24, True)
    ]


def test_json_in_utf_16_with_counters_as_text(tmp_path):
    content = dump(STUCK, WORLD)
    content["pg_status"]["0"] = {"last_enqueued_collective": "10", "last_completed_collective": "9"}
    [read], _ = read_content(tmp_path, json.dumps(content).encode("utf-16"), "dump_3.json")
    assert (read.rank, read.status.select("enqueued", "completed").row(0)) == (3, (10, 9))


def test_a_dump_of_no_known_rank_is_refused(tmp_path):
    with pytest.raises(InputError, match="cannot tell whose dump"):
        read_content(tmp_path, pickle.dumps(dump(STUCK, WORLD)), "dump_48213")


def test_a_pickle_that_calls_something_is_refused_unrun(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match="more than plain data"):
        read_content(tmp_path, pickle.dumps(dump(STUCK, WORLD) | {"x": MakesFolder()}), "dump_0")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(b"Nr\xff\xff\xff\x7f.", id="a huge memo index"),
        pytest.param(b"X\xff\xff\xff\x7fabc.", id="a huge length"),
        pytest.param(b"})" + b"\x85" * 200_000 + b"Ns.", id="a deeply nested key"),
        pytest.param(b"\x95" + b"\x7f" * 8 + b"N.", id="a huge frame"),
    ],
)
def test_a_pickle_cannot_exhaust_memory_or_the_stack(tmp_path, body):
    with pytest.raises(InputError, match=r"refused|cut off"):
        read_content(tmp_path, b"\x80\x04\x8c\x11version pg_config" + body, "dump_0")


def test_fuzzed_dumps_are_read_or_refused(tmp_path):
    content = dump([*history(1, 2), entry(1, "recv 0<-1")], WORLD)
    seeds = [pickle.dumps(content, 2), pickle.dumps(content, 4), json.dumps(content).encode()]
    rng, path, outcomes = random.Random(0), tmp_path / "dump_0", set()
    for _ in range(1500):
        data = bytearray(rng.choice(seeds))
        at = rng.randrange(len(data))
        data[at : at + rng.choice([0, 1, 1, 1, 9999])] = rng.randbytes(1)
        path.write_bytes(data)
        try:
            outcomes.add(len(list(read_flight_dump(InputFile(path), ReadContext()))))
        except InputError:
            outcomes.add(0)
    assert outcomes == {0, 1}


def pipeline_dumps(stuck, after, stages=4, microbatches=4):
    """Runs one-forward-one-backward in batched sends, until a stage stops before a batch."""
    programs = []
    for stage in range(stages):
        up, down = [stage - 1] * (stage > 0), [stage + 1] * (stage < stages - 1)
        warm = min(stages - stage - 1, microbatches)
        batches = [[("recv", up)], [("send", down)]] * warm + [[("recv", up)]]
        for left in reversed(range(microbatches - warm)):
            batches += [[("send", down), ("recv", down)], [("send", up), ("recv", up * bool(left))]]
        batches += [[("recv", down)], [("send", up)]] * warm
        calls = ([(op, peer) for op, peers in batch for peer in peers] for batch in batches)
        programs.append([batch for batch in calls if batch])
    programs[stuck] = programs[stuck][:after]
    done = [0] * stages

    def queued(stage, call, count):
        return sum(batch.count(call) for batch in programs[stage][:count])

    def can_finish(stage):
        other = {"send": "recv", "recv": "send"}
        return done[stage] < len(programs[stage]) and all(
            queued(peer, (other[op], stage), done[peer] + 1)
            >= queued(stage, (op, peer), done[stage] + 1)
            for op, peer in programs[stage][done[stage]]
        )

    while ready := list(filter(can_finish, range(stages))):
        done[ready[0]] += 1
    dumps = {stage: [] for stage in range(stages)}
    for stage, own in dumps.items():
        for seq, batch in enumerate(programs[stage][: done[stage] + 1], 1):
            own += [entry(seq, f"{op} {stage}{ARROWS[op]}{peer}") for op, peer in batch]
            own.append(entry(seq, "coalesced", done=seq <= done[stage]))
    return dumps


ARROWS = {"send": "->", "recv": "<-"}


@both_forms
@pytest.mark.parametrize("stuck", range(4))
def test_a_pipeline_of_batched_sends_blames_the_stage_that_stopped(tmp_path, stuck, only_pending):
    for after in (1, 3, 4):
        dumps = pipeline_dumps(stuck, after)
        folder = write_dumps(tmp_path / f"run{after}", dumps, WORLD, only_pending=only_pending)
        assert outcome(folder) == ("hung", [stuck])


@pytest.mark.parametrize(("quiet_s", "verdict"), [(3, "inconclusive"), (60, "hung"), (-60, "hung")])
def test_dumps_saved_at_the_pace_of_their_entries_are_of_a_moving_job(tmp_path, quiet_s, verdict):
    paced = [entry(seq, done=seq < 10, at=seq * 2 * 10**9) for seq in range(1, 11)]
    folder = write_dumps(tmp_path / "run", {0: paced, 1: paced, 2: paced[:9], 3: paced}, WORLD)
    saved = paced[-1]["time_created_ns"] + quiet_s * 10**9
    for path in folder.iterdir():
        os.utime(path, ns=(saved, saved))
    assert outcome(folder) == (verdict, [2] if verdict == "hung" else [])


@pytest.mark.parametrize(("fresh", "verdict"), [(3, "inconclusive"), (1, "hung")])
def test_operations_that_have_only_just_completed(tmp_path, fresh, verdict):
    moving = [*history(8, 8), entry(9, state="completed"), entry(10)]
    entries = {rank: moving if rank < fresh else STUCK for rank in range(3)} | {3: ABSENT}
    assert outcome(write_dumps(tmp_path / "run", entries, WORLD))[0] == verdict


@pytest.mark.parametrize(("quiet_s", "verdict"), [(3, "inconclusive"), (600, "hung")])
@pytest.mark.parametrize("saved_s", [3, 3600])
def test_a_dumps_own_date_counts_before_its_files(tmp_path, quiet_s, verdict, saved_s):
    done = [entry(seq, done=True, at=seq * 2 * 10**9) for seq in range(1, 10)]
    last = entry(10, state="started", at=20 * 10**9)
    queued = last["time_created_ns"]
    waiting = [*done, last | {"time_discovered_started_ns": queued + quiet_s * 10**9}]
    folder = write_dumps(tmp_path / "run", {0: waiting, 1: waiting, 2: done, 3: waiting}, WORLD)
    for path in folder.iterdir():
        os.utime(path, ns=(queued + saved_s * 10**9,) * 2)
    assert outcome(folder) == (verdict, [2] if verdict == "hung" else [])


@both_forms
@pytest.mark.parametrize("flagged", [False, True], ids=["counted as collectives", "flagged"])
def test_batches_as_other_versions_record_them(tmp_path, flagged, only_pending):
    dumps = pipeline_dumps(1, 3)
    for item in (item for own in dumps.values() for item in own):
        as_collective = {"collective_seq_id": item["p2p_seq_id"], "p2p_seq_id": 0}
        item.update({"is_p2p": True} if flagged else as_collective)
    folder = write_dumps(tmp_path / "run", dumps, WORLD, only_pending=only_pending)
    assert outcome(folder) == ("hung", [1])
