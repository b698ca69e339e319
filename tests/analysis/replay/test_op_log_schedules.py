"""Op logs of schedules that the published samples lack, written by a plain event loop."""

import polars as pl
import pytest

import laggard

FORWARD, BACKWARD, HOP, REDUCE = 1.0, 2.0, 0.1, 0.5


def write_log(folder, *, chunks, log_empty_messages, overlap, slow_rank=None, stages=2, batches=2):
    """Two replicas run all forwards, chunk by chunk, and then all backwards."""
    rows, places = [], range(stages * chunks)
    for step in range(6):
        free, counts = [0.0] * (2 * stages), {}

        def log(rank, optype, start, end, chunk=-1, step=step, counts=counts):
            seq = counts[rank, optype] = counts.get((rank, optype), -1) + 1
            rows.append((step, rank % 2, rank // 2, rank, optype, seq, start, end - start, chunk))

        sent, gradients = {}, {}
        for direction, order, cost in (
            ("forward", places, FORWARD),
            ("backward", places[::-1], BACKWARD),
        ):
            for place in order:
                for replica in range(2):
                    rank, chunk = 2 * (place % stages) + replica, place // stages
                    for batch in range(batches):
                        start = free[rank]
                        if place != order[0]:
                            sender, posted = sent.pop((replica, batch))
                            start = max(start, posted) + HOP
                            log(sender, f"{direction}-send", posted, start)
                        if place != order[0] or log_empty_messages:
                            log(rank, f"{direction}-recv", free[rank], start)
                        free[rank] = start + cost * (2 if rank == slow_rank else 1)
                        log(rank, f"{direction}-compute", start, free[rank], chunk)
                        sent[replica, batch] = (rank, free[rank])
                        if place == order[-1] and log_empty_messages:
                            log(rank, f"{direction}-send", free[rank], free[rank])
                    gradients[rank, chunk] = free[rank]
        for rank in range(2 * stages):
            optype = "separate-grads-all-reduce" if overlap else "grads-reduce-scatter"
            for chunk in reversed(range(chunks)) if overlap else [0]:
                end = max(gradients[rank, chunk], gradients[rank ^ 1, chunk]) + REDUCE
                log(rank, optype, gradients[rank, chunk], end, chunk)
            log(rank, "optimizer", end, end + 0.1)
    names = ["step", "dp_rank", "stage", "rank", "optype", "seq_id", "start_ts", "duration", "mc"]
    folder.mkdir()
    pl.DataFrame(rows, names, orient="row").write_parquet(folder / "trace-x.parquet")
    (folder / "meta-x.yaml").write_text(f"dp_size: 2\npp_size: {stages}\nvpp_size: {chunks}\n")
    return folder


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("chunks", "log_empty_messages"), [(1, False), (2, True), (2, False), (3, True)]
)
def test_the_predicted_step_is_that_of_the_job_without_the_fault(
    tmp_path, chunks, log_empty_messages, overlap
):
    settings = {"chunks": chunks, "log_empty_messages": log_empty_messages, "overlap": overlap}
    healthy = laggard.whatif(write_log(tmp_path / "healthy", **settings))
    slow = write_log(tmp_path / "slow", slow_rank=3, **settings)

    replayed = laggard.whatif(slow, fixes=["rank=3"])

    assert max(healthy.replay_error, replayed.replay_error) < 0.005
    assert replayed.recorded_step_s > 1.3 * healthy.recorded_step_s
    assert replayed.fixed_step_s == pytest.approx(healthy.recorded_step_s, rel=0.02)
    assert [(f.cause, f.ranks) for f in laggard.diagnose(slow).findings] == [("slow_worker", [3])]


def test_a_negative_duration_is_refused_with_its_row(tmp_path):
    folder = write_log(tmp_path / "log", chunks=1, log_empty_messages=False, overlap=False)
    path = folder / "trace-x.parquet"
    rows = pl.read_parquet(path)
    rows[4, "duration"] = -1.0
    rows.write_parquet(path)
    with pytest.raises(
        laggard.InputError, match=r"trace-x.parquet: row 5 has the impossible duration"
    ):
        laggard.ingest(folder)
