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
        or "none is writable, so every run compiles; set NUMBA_CACHE_DIR",
        "GPU": installation["gpu"] or f"none: {installation['why_no_gpu']}",
    }
    verdict = f"{len(checks) - len(failed)} of {len(checks)} kernel checks passed."
    faults = ["FAILED {kernel} ({dtype}) on {device}: {fault}".format(**check) for check in failed]
    return "\n".join([verdict, *faults, "", fields_text(fields)])
