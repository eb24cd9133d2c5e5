"""The back end for NVIDIA GPUs. Only this package imports Triton and the CUDA driver."""
