"""Real gloo jobs that know nothing of Laggard, for `laggard run` to record."""
