"""Verdicts on nodes, from the results of their tests."""
