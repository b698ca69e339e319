"""Logs as Megatron prints them, with each rank's timers."""

import random

SETTINGS = (
    "using world size: 16, data-parallel size: 4, context-parallel size: 1, "
    "tensor-model-parallel size: 2, pipeline-model-parallel size: 2\n"
)


def iteration(step, ms):
    clock = f"2026-01-01 {step * 12 // 3600:02}:{step * 12 // 60 % 60:02}:{step * 12 % 60:02}"
    return (
        f" [{clock}] iteration {step:8}/ 5000 | elapsed time per iteration (ms): {ms:.1f} | x |\n"
    )


def block(timers):
    lines = ["times across ranks (ms):"]
    for name, times in timers.items():
        lines += [f"  {name}:", *(f"     rank {r:2d}: {t:.2f}" for r, t in times.items() if t)]
    return "\n".join(lines) + "\n"


def with_timers(slow=(), starved=(), settings=SETTINGS, steps=40):
    """Two stages of eight ranks, of which the last has a little more to do."""
    noise, ranks = random.Random(0), range(16)
    text = settings + block({"model-and-optimizer-setup": dict.fromkeys(ranks, 9000)})
    for step in range(1, steps + 1):
        pace = {
            r: noise.gauss(1, 0.004) * (1.3 if r in slow else 1) * (1 + r // 8 / 50) for r in ranks
        }
        batch = {r: 2500 if r in starved else 20 for r in ranks}
        whole = max(9000 * pace[r] + batch[r] for r in ranks) + 500
        text += iteration(step, whole + 100) + block(
            {
                "forward-backward": dict.fromkeys(ranks, whole),
                "forward-compute": {r: 3000 * pace[r] + batch[r] for r in ranks},
                "backward-compute": {r: 6000 * pace[r] for r in ranks},
                "batch-generator": batch,
                "forward-recv": {r: 200 * (r // 8) for r in ranks},
                "optimizer": dict.fromkeys(ranks, 100),
            }
        )
        if step % 10 == 0:
            text += block({"evaluate": dict.fromkeys(ranks, 77000)})
    return text
