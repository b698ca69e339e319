"""Live alerts on a running job."""
