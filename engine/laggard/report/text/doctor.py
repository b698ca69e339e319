"""The text of `laggard doctor`."""

from collections.abc import Mapping
from typing import Any

from laggard.report.text.tables import fields_text


def doctor_text(installation: Mapping[str, Any]) -> str:
    checks = installation["checks"]
    failed = [check for check in checks if check["fault"]]
    fields = {
        "Python": f"{installation['python']} on {installation['platform']}",
        "libraries": installation["libraries"],
        "threads": installation["threads"],
        "kernel cache": installation["kernel_cache"]
        or (
            "no cache folder is writable, so every run compiles the kernels again; set "
            "NUMBA_CACHE_DIR"
        ),
        "GPU": installation["gpu"] or f"none: {installation['why_no_gpu']}",
    }
    if installation["compiled"] is not None:
        fields["compiled"] = f"{installation['compiled']} kernels"
    if speeds := installation["speeds"]:
        fields["GPU start-up"] = f"{speeds['start_up_s']:.1f} s"
        up, down = (speeds[f"{way}_bytes_per_s"] / 1e9 for way in ("upload", "download"))
        fields["copies"] = f"{up:.1f} GB/s to the GPU, {down:.1f} GB/s back"
        for kernel, cpu in speeds["cpu_ns_per_value"].items():
            gpu = speeds["gpu_ns_per_value"][kernel]
            fields[kernel] = f"{cpu:.3f} ns a value on the CPU, {gpu:.3f} on the GPU"
    verdict = f"{len(checks) - len(failed)} of {len(checks)} kernel checks passed."
    faults = ["FAILED {kernel} ({dtype}) on {device}: {fault}".format(**check) for check in failed]
    return "\n".join([verdict, *faults, "", fields_text(fields)])
