"""The work between the library's matrix products, as Triton kernels for CUDA and Ascend."""
