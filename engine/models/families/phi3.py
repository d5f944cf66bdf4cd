"""Phi-3 and 3.5. Their checkpoints join Q, K and V in one tensor, and gate and up in another."""

from dataclasses import replace

from tune.engine.models.families import llama
from tune.engine.models.spec.architecture import Architecture
from tune.engine.models.spec.hf_config import HfConfig

_SIZES = {"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "max_position_embeddings": 4096}


def read(config: HfConfig) -> Architecture:
    config = config.over(**_SIZES, original_max_position_embeddings=4096, rms_norm_eps=1e-5)
    if (scaling := config.section("rope_scaling")).get("type") in ("su", "yarn"):  # earlier names of the same
        config = config.of({**config.values, "rope_scaling": {**scaling.values, "rope_type": "longrope"}})
    model = llama.read(config)
    return replace(model, window=llama.window(config), sliding=frozenset(range(model.layers)))
