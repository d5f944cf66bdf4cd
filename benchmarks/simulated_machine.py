"""A made-up calibration, for the benchmarks that run only in the simulator."""

import numpy as np

from tune.engine.protocol import EngineInfo
from tune.tuner.simulate.calibration import Calibration
from tune.tuner.simulate.cost_model import CostModel

# About SmolLM2-135M on two AVX2 cores, with 10% jitter.
PACE = np.random.default_rng(0).lognormal(0, 0.1, 5000).tolist()
COST = CostModel(
    token_knots=[1, 4],
    token_s=[3e-4, 2e-3],
    logit_knots=[0, 1],
    logit_s=[3e-3, 3e-4],
    step_s=0.01,
    admission_s=5e-4,
    key_s=2e-6,
    pair_s=7e-7,
    slot_s=0.015,
    pace=PACE,
)
INFO = EngineInfo(
    backend="simulated",
    dtype="",
    vocab_size=100,
    max_model_len=8192,
    num_blocks=10_000,
    block_size=16,
    cache_bytes=10**9,
)
CALIBRATION = Calibration(info=INFO, available_bytes=4 * 10**9, request_s=0.003, cost=COST)
