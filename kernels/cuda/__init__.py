"""The CUDA kernels, written with Numba, and their launch code, which uses CuPy.

Kernels cooperate through shared memory and barriers only, never warp shuffles, so that the same
source runs on Numba's simulator.
"""
