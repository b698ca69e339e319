"""Real multi-process gloo jobs with planted faults: `python -m benchmarks.gloo_jobs --help`."""
