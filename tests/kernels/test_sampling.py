import pytest
import torch
from scipy.stats import chisquare

from support.ops import noise_key
from tune.kernels.cpu import _native
from tune.kernels.cpu.backend import NativeBackend
from tune.kernels.interface import SamplingBatch

PROBABILITIES = torch.tensor([0.1, 0.4, 0.05, 0.25, 0.2])
DRAWS = 20_000


@pytest.mark.parametrize("vary", ["seed", "position"])
@pytest.mark.parametrize(
    ("temperature", "min_p", "top_k", "top_p", "weights"),
    [
        (1, 0, 0, 1, [10, 40, 5, 25, 20]),
        (0.5, 0.2, 0, 1, [0, 1600, 0, 625, 400]),  # min-p sees the temperature
        (0.5, 0, 0, 1, [100, 1600, 25, 625, 400]),
        (1, 0, 2, 1, [0, 40, 0, 25, 0]),
        (1, 0, 0, 0.7, [0, 40, 0, 25, 20]),
        (1, 0, 3, 0.7, [0, 40, 0, 25, 0]),  # top-p sees the probabilities that top-k renormalised
    ],
)
def test_draws_follow_the_distribution(vary, temperature, min_p, top_k, top_p, weights):
    keys = [noise_key(i, 0, 3) if vary == "seed" else noise_key(3, 0, i) for i in range(DRAWS)]
    ones = torch.ones(DRAWS)
    sampling = SamplingBatch(ones * temperature, ones * min_p, (ones * top_k).int(), ones * top_p, torch.tensor(keys))
    ops = NativeBackend(torch.float32, _native.runnable_levels()[0], 2)
    counts = ops.sample(PROBABILITIES.log().repeat(DRAWS, 1), sampling).bincount(minlength=5)
    expected = torch.tensor(weights, dtype=torch.float64) / sum(weights) * DRAWS
    assert counts[expected == 0].sum() == 0
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


def test_the_keys_are_those_that_earlier_seeded_answers_rest_on():
    keys = [noise_key(*draw) for draw in [(0, 0, 0), (-5, 3, 77), (2**63 - 1, 127, 131071)]]
    assert keys == [-6411193824288604561, 672084853601419704, -6445510083061740648]


def test_seed_choice_and_position_all_change_the_noise():
    keys = {
        noise_key(seed, choice, position) for seed in range(-5, 5) for choice in range(10) for position in range(10)
    }
    assert len(keys) == 1000
