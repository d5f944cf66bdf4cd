import pytest
import torch

from support.pretend_gpu import faithful_interpreter


@pytest.fixture(autouse=True)
def _seeded_and_poisoned():
    """What a kernel should write starts as NaN or the largest integer."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    with faithful_interpreter():
        yield
    torch.use_deterministic_algorithms(False)
