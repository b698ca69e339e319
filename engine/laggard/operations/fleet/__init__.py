"""The fleet report: what stragglers cost across all jobs."""
