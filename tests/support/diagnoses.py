"""Diagnoses written out, for the code that presents them."""

from laggard.analysis.diagnosis.results import Coverage, Diagnosis, Finding


def finding(**changes):
    fields = {
        "cause": "slow_worker",
        "detail": "thermal_throttle",
        "ranks": [41],
        "hosts": ["gpu-0005"],
        "pattern": "persistent",
        "first_step": 120,
        "last_step": 199,
        "lost_fraction": 0.23,
        "lost_gpu_hours": 3.4,
        "evidence": ["Its kernels take 31% longer."],
        "sql": "SELECT * FROM steps WHERE rank = 41",
        "action": "Drain gpu-0005.",
    }
    return Finding(**fields | changes)


def diagnosis(*findings, verdict="straggling", warnings=(), job="run", steps=200):
    coverage = Coverage(
        ranks_seen=63,
        missing_ranks=[12],
        warnings=list(warnings),
        world_size=64,
        clock_uncertainty_ns=40_000,
    )
    return Diagnosis(
        job=job,
        verdict=verdict,
        slowdown=1.31 if verdict == "straggling" else None,
        steps=steps,
        coverage=coverage,
        findings=list(findings),
        step_s=1.5,
    )
