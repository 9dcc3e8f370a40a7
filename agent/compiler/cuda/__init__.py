"""The back end for NVIDIA's GPUs: CUDA C++ through NVRTC."""
