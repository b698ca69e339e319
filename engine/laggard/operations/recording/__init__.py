"""Puts the recorder into a job from outside, and asks a running job for profiles."""
