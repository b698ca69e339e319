"""Models of stragglers and their mitigations."""
