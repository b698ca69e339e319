"""Kernels that read bytes: JSON, Parquet pages and pickles."""
