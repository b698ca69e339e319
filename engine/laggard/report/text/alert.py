"""An alert or a capture as one line for the terminal."""

from laggard.operations.recording.capture import Capture
from laggard.operations.watch.alerts import TROUBLE, Alert
from laggard.report.text.terminal import paint, safe
from laggard.units import counted, moment, size


def alert_text(alert: Alert) -> str:
    when = moment(alert.time_ns // 10**9 * 10**9)
    step = "" if alert.step is None else f"  step {alert.step}"
    return f"{when}{step}  {paint(safe(alert.text), 'bad' if alert.state in TROUBLE else 'good')}"


def capture_text(capture: Capture) -> str:
    return safe(
        f"profiled steps {capture.first_step} to {capture.last_step} on "
        f"{counted(len(capture.ranks), 'rank')} into {capture.folder} ({size(capture.bytes)})"
    )
