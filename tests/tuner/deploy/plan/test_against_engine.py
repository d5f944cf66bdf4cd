"""Holds the plan's memory figures against an engine that runs, for each kind of layer and cache."""

import numpy as np
import pytest

from support.marks import slow_except
from tune.engine import LLM
from tune.engine.protocol import NewRequest
from tune.kernels.cpu import selfcheck
from tune.kernels.cpu.matrix import Packer
from tune.tuner.deploy.plan.layout import Layout
from tune.tuner.recipe import files

# Each built-in recipe, cut down to about 100 MiB of weights.
_SMALL = {"vocab_size": 4096, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 4}
CUTS = {
    "qwen3.5-35b-a3b": {"num_experts": 8},
    "gemma4-26b-a4b": {"num_experts": 8, "num_hidden_layers": 6},
    "gpt-oss-20b": {"num_local_experts": 16},
    "deepseek-v3": {"n_routed_experts": 32, "num_attention_heads": 32, "moe_intermediate_size": 1024},
    "nemotron3-nano": {"n_routed_experts": 12, "hybrid_override_pattern": "MEM*E"},
    "lfm2-1.2b": {"block_ff_dim": 12288},
}
pytestmark = pytest.mark.filterwarnings("ignore:The weights are random")


@pytest.fixture
def packed_sizes(monkeypatch):
    """Collects the size of each piece of memory that the native backend takes for a matrix.

    The plan counts plain weights, since what compact ones save depends on their values.
    """
    sizes, pack = [], Packer.pack

    def counted(*arguments):
        matrix = pack(*arguments)
        sizes.extend(each.nbytes for each in matrix.memory if isinstance(each, np.ndarray))
        return matrix

    monkeypatch.setattr(Packer, "pack", counted)
    monkeypatch.setattr("tune.kernels.cpu.matrix._MOST_COMPACT_SHARE", 0)
    monkeypatch.setattr(selfcheck, "disagreeing_ops", lambda *_: [])  # which packs matrices of its own
    return sizes


@pytest.mark.parametrize("name", slow_except(CUTS, quick=["qwen3.5-35b-a3b"]))
def test_the_weights_and_the_cache_take_what_the_plan_says(packed_sizes, name):
    changes = [f"model.config.{key}={value}" for key, value in (_SMALL | CUTS[name]).items()]
    settings = ["model.load_format=dummy", "device.type=cpu", "parallel.tensor=1", "model.max_model_len=512"]
    recipe = files.load([name, *changes, *settings, "cache.memory=64MiB", "scheduler.max_num_seqs=4"]).recipe
    planned = Layout.of(recipe, None)
    llm = LLM(recipe.engine)
    runner = llm.core._executor._runner
    assert (llm.info.cache_bytes, llm.info.cache_tokens) == (planned.cache_bytes, planned.cache.tokens)
    spare_block_bytes = planned.cache_bytes // planned.cache.num_blocks
    assert sum(each.nbytes for each in runner.kv_cache.tensors) == planned.cache_bytes + spare_block_bytes
    assert sum(packed_sizes) == pytest.approx(planned.weight_bytes, rel=0.03)

    # As many requests as the plan promises start at once, and no more.
    for index in range(planned.requests_of(64) + 1):
        llm.core.scheduler.add(NewRequest(str(index), [index] * 64, 1))
    admitted = [llm.core.kv_cache.admit(request) for request in llm.core.scheduler.requests.values()]
    assert admitted == [0] * planned.requests_of(64) + [None]
