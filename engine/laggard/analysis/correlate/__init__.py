"""Sets telemetry and logs beside a job's findings."""

from laggard.analysis.correlate.chart import culprit_telemetry
from laggard.analysis.correlate.details import add_details

__all__ = ["add_details", "culprit_telemetry"]
