"""The GPU backend: Triton kernels, cuBLAS and CUDA graphs.

No kernel is specialised on the size of a step, so none is compiled while serving.
"""
