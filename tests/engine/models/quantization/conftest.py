import functools

import pytest

from tune.engine.runtime.placement import native_level
from tune.engine.worker.start import backends
from tune.kernels.cpu.backend import LEVELS_THAT_BOUND_PAIRS


@pytest.fixture(autouse=True)
def reference_rounds_as_this_machine(monkeypatch):
    bounds_pairs = native_level("auto") in LEVELS_THAT_BOUND_PAIRS
    reference = functools.partial(backends.ReferenceBackend, bounds_pairs=bounds_pairs)
    monkeypatch.setattr(backends, "ReferenceBackend", reference)
