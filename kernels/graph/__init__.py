"""Kernels on spans and their dependencies: nesting, matching and replay."""
