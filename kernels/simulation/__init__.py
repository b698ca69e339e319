"""Kernels of the simulator and of generated jobs."""
