"""Mitigations for the causes found in a job, priced on that job."""
