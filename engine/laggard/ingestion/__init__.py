"""Carries raw input through readers and the timeline into the lake."""
