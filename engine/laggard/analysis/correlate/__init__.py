"""Sets telemetry and logs beside a job's findings."""

from laggard.analysis.correlate.chart import culprit_telemetry
from laggard.analysis.correlate.details import add_details
from laggard.analysis.correlate.explained import with_telemetry

__all__ = ["add_details", "culprit_telemetry", "with_telemetry"]
