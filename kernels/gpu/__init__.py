"""The GPU backend: Triton kernels, cuBLAS and CUDA graphs.

No kernel is specialised on the size of a step, so none is compiled while serving.
"""

MAX_HEAD_SIZE = 512  # and it must be even
