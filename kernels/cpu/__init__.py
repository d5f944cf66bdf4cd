"""The native CPU backend: C++ kernels, compiled once for each level, which is an instruction set such as avx2."""

BUILD_ADVICE = (
    "Install a C++20 compiler (GCC 11 or Clang 14, or later), "
    "then in tune's source folder run `rm -rf build && pip install -v --force-reinstall --no-deps .`"
)
