"""Every op in plain torch: the oracle in tests, and the fallback where the native kernels are missing."""

from tune.kernels.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
