"""Joins ranks: steps, collectives, clocks and topology."""
