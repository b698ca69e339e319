"""How far ranks lie from their peers in each step, on the CPU and with CUDA."""
