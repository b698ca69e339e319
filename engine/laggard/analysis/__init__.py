"""Answers computed from a stored job. Nothing here prints or parses."""
