"""Synthetic jobs with planted faults. Shares no timing logic with the analysis that it tests."""
