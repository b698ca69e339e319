"""Running on a fleet: reports, node health, live alerts and node tests."""
