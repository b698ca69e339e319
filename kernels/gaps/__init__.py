"""The gaps in a union of intervals, on the CPU and with CUDA."""
