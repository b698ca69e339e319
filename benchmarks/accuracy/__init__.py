"""How often `diagnose` is right on generated jobs. Run it with `python -m benchmarks.accuracy`."""
