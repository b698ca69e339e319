"""A watched job's alert as one line for the terminal."""

from laggard.operations.watch.alerts import TROUBLE, Alert
from laggard.report.text.terminal import paint, safe
from laggard.units import moment


def alert_text(alert: Alert) -> str:
    when = moment(alert.time_ns // 10**9 * 10**9)
    step = "" if alert.step is None else f"  step {alert.step}"
    return f"{when}{step}  {paint(safe(alert.text), 'bad' if alert.state in TROUBLE else 'good')}"
