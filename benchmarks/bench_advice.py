"""Follows `advise` on real gloo jobs, and puts the predicted gain beside the measured one."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.gloo_jobs.jobs import Job
from benchmarks.harness import Figure, Setting, benchmark
from laggard.api.advise import advise

_REBALANCED = {
    "4 stages": Job("pipeline", split=(1, 2, 2, 3), steps=24),
    "2 stages of 2 replicas": Job("pipeline_replicas", split=(3, 1), steps=24),
}
_STALLING = Job("ddp", "random_stall", delay_s=0.2, probability=0.15, steps=48)


@benchmark
def predicted_gains(setting: Setting) -> Iterator[Figure]:
    from benchmarks.gloo_jobs.record import record

    def trial(name: str, job: Job, mitigation: str) -> Iterator[Figure]:
        before = record(job, setting.scratch / name)["step_s"]
        advice = advise(setting.scratch / name, split=job.split, lake=setting.scratch / "lake")
        offered = [option for option in advice.options if option.mitigation == mitigation]
        assert offered, f"{mitigation} was not offered for {name}"
        split = tuple(map(int, offered[0].split or ()))
        changed = replace(job, split=split) if split else replace(job, layout="hierarchical")
        measured = 1 - record(changed, setting.scratch / f"{name} after")["step_s"] / before
        title = f"{name}: predicted {offered[0].gain:.1%}, measured {measured:.1%}; off by"
        yield Figure(title, 100 * abs(offered[0].gain / measured - 1), "%", at_most=10)

    for name, job in setting.size(_REBALANCED, quick={}).items():
        yield from trial(f"rebalancing {name}", job, "rebalance_stages")
    if not setting.quick:
        yield from trial("hierarchical averaging", _STALLING, "hierarchical_sgd")
