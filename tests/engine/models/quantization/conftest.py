import functools

import pytest

from tune.engine.runtime.placement import native_level
from tune.engine.worker.start import backends
from tune.kernels.cpu import _native


@pytest.fixture(autouse=True)
def reference_rounds_as_this_machine(monkeypatch):
    bounds_pairs = _native.Device(native_level("auto"), 1).int8_version > 1
    reference = functools.partial(backends.ReferenceBackend, bounds_pairs=bounds_pairs)
    monkeypatch.setattr(backends, "ReferenceBackend", reference)
