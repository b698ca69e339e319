"""Made-up results of node tests, laid out as the programs write them."""

import json

from support.cli import laggard

HEADER = (
    "#       size         count      type   redop    root" + "     time   algbw   busbw #wrong" * 2
)


def nccl_log(hosts, busbw, *, gpus=8, model="NVIDIA H100", top=30, wrong=0, end=True, prefix=""):
    """An all-reduce that reaches `busbw` GB/s at large sizes, up to 2**top bytes."""
    ranks = len(hosts) * gpus
    lines = [f"# nThread 1 nGpus 1 minBytes 8 maxBytes {2**top} step: 2(factor)", "# Using devices"]
    lines += [
        f"#  Rank {r:2} Group  0 Pid 77 on {hosts[r // gpus]} device {r % gpus} [0x1b] {model}"
        for r in range(ranks)
    ]
    lines.append(HEADER)
    for size in (2**power for power in range(10, top + 1 if end else 15)):
        bus = busbw * min(1, size / 2**24)
        alg = bus * ranks / (2 * (ranks - 1))
        half = f" {size / alg / 1e3:8.1f} {alg:7.2f} {bus:7.2f} {wrong if size == 2**12 else 0:6}"
        lines.append(f"{size:12} {size // 4:13}     float     sum      -1{half}{half}")
    if end:
        lines.append(f"# Out of bounds values : {'2 FAILED' if wrong else '0 OK'}")
    return "".join(f"{prefix}{line}\n" for line in lines)


def sweep_run(hosts, rates, **changes):
    run = {"test": "compute", "hosts": hosts, "ranks": 1, "device": "NVIDIA H100"}
    run |= {"setup": "torch.float16", "unit": "TFLOP/s", "size": 8192, "seconds": 600}
    return run | {"rates": rates, "correct": True} | changes


def sweep_file(runs, unfinished=()):
    return json.dumps({"laggard_sweep": 1, "unfinished": unfinished, "runs": runs})


def dcgm_diag(status, **result):
    tests = [{"name": "Memory", "results": [{"gpu_id": "3", "status": status, **result}]}]
    categories = [{"category": "Hardware", "tests": tests}]
    return json.dumps({"DCGM GPU Diagnostic": {"test_categories": categories}}, indent=1)


def qualify(folder, files, *options):
    """The JSON verdict on `files`, a mapping of names to text."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return laggard("qualify", folder, "--format", "json", *options).json()


def verdicts(result):
    return {node["host"]: node["verdict"] for node in result["nodes"]}
