"""Rolling quantiles and moments, with their CPU and CUDA kernels."""
