"""The inference engine. Names are imported on first use, so that reading a config loads no torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tune.engine.config.schema import EngineConfig
    from tune.engine.errors import ConfigError, EngineError, Overloaded, RequestError
    from tune.engine.frontend.adapters import LoRARequest
    from tune.engine.frontend.async_llm import AsyncLLM
    from tune.engine.frontend.llm import LLM
    from tune.engine.frontend.outputs.results import (
        BeamSearchOutput,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingRequestOutput,
        Logprob,
        PoolingRequestOutput,
        RequestOutput,
        ScoringRequestOutput,
    )
    from tune.engine.frontend.params.sampling_params import BeamSearchParams, SamplingParams, StructuredOutputsParams
    from tune.engine.frontend.pooling.params import PoolingParams, ScoringParams

_MODULES = {
    "AsyncLLM": "frontend.async_llm",
    "BeamSearchOutput": "frontend.outputs.results",
    "BeamSearchParams": "frontend.params.sampling_params",
    "ClassificationRequestOutput": "frontend.outputs.results",
    "CompletionOutput": "frontend.outputs.results",
    "ConfigError": "errors",
    "EmbeddingRequestOutput": "frontend.outputs.results",
    "EngineConfig": "config.schema",
    "EngineError": "errors",
    "LLM": "frontend.llm",
    "LoRARequest": "frontend.adapters",
    "Logprob": "frontend.outputs.results",
    "Overloaded": "errors",
    "PoolingParams": "frontend.pooling.params",
    "PoolingRequestOutput": "frontend.outputs.results",
    "RequestError": "errors",
    "RequestOutput": "frontend.outputs.results",
    "SamplingParams": "frontend.params.sampling_params",
    "ScoringParams": "frontend.pooling.params",
    "ScoringRequestOutput": "frontend.outputs.results",
    "StructuredOutputsParams": "frontend.params.sampling_params",
}
__all__ = [
    "LLM",
    "AsyncLLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "ConfigError",
    "EmbeddingRequestOutput",
    "EngineConfig",
    "EngineError",
    "LoRARequest",
    "Logprob",
    "Overloaded",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ScoringParams",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
