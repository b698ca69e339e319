"""Whether a job is hung, and on whom."""
