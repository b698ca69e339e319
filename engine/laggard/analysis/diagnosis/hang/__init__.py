"""Whether a job is hung or has crashed, and on whom."""

from laggard.analysis.diagnosis.hang.stoppage import Stoppage, examine

__all__ = ["Stoppage", "examine"]
