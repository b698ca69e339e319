"""One step in detail: its timeline, its critical path and what happened around it."""
