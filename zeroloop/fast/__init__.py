"""Optional speed: fused layers, flat parameters, CUDA graphs and Triton kernels."""
