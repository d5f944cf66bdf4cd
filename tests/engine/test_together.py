"""Features in random combinations change no answer, and leave no block."""

import gc

import pytest

from support import together

pytestmark = pytest.mark.filterwarnings("ignore:.* workers with", "ignore:prompt .* ended early")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    together.save_all(folder := tmp_path_factory.mktemp("together"))
    yield folder
    together.plainest.cache_clear()
    gc.collect()


def test_in_one_process(folder):
    loads = [together.check(folder, seed) for seed in range(1, 31)]
    for counter in ("preemptions", "accepted_tokens", "saved_tokens"):
        assert any(getattr(load, counter) for load in loads), f"no draw had {counter}"


@pytest.mark.parametrize(("seed", "layout"), [(0, "pipeline"), (1, "experts"), (2, "pools")])
def test_over_several(folder, seed, layout):
    together.check(folder, seed, layout)
