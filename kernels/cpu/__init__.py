"""The native CPU backend: C++ kernels, compiled once for each instruction set."""
