"""Building blocks that other kernels share: vectors, sorting and argument checks."""
