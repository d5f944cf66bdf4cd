"""The inference engine. Names are imported on first use, so that reading a config loads no torch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tune.engine.config.schema import EngineConfig
    from tune.engine.errors import ConfigError, EngineError, Overloaded, RequestError
    from tune.engine.frontend.adapters import LoRARequest
    from tune.engine.frontend.async_llm import AsyncLLM
    from tune.engine.frontend.llm import LLM
    from tune.engine.frontend.outputs.embedding import PoolingParams
    from tune.engine.frontend.outputs.results import (
        BeamSearchOutput,
        CompletionOutput,
        EmbeddingRequestOutput,
        Logprob,
        RequestOutput,
    )
    from tune.engine.frontend.params.sampling_params import BeamSearchParams, SamplingParams, StructuredOutputsParams

_MODULES = {
    "AsyncLLM": "frontend.async_llm",
    "BeamSearchOutput": "frontend.outputs.results",
    "BeamSearchParams": "frontend.params.sampling_params",
    "CompletionOutput": "frontend.outputs.results",
    "ConfigError": "errors",
    "EmbeddingRequestOutput": "frontend.outputs.results",
    "EngineConfig": "config.schema",
    "EngineError": "errors",
    "LLM": "frontend.llm",
    "LoRARequest": "frontend.adapters",
    "Logprob": "frontend.outputs.results",
    "Overloaded": "errors",
    "PoolingParams": "frontend.outputs.embedding",
    "RequestError": "errors",
    "RequestOutput": "frontend.outputs.results",
    "SamplingParams": "frontend.params.sampling_params",
    "StructuredOutputsParams": "frontend.params.sampling_params",
}
__all__ = [
    "LLM",
    "AsyncLLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "CompletionOutput",
    "ConfigError",
    "EmbeddingRequestOutput",
    "EngineConfig",
    "EngineError",
    "LoRARequest",
    "Logprob",
    "Overloaded",
    "PoolingParams",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
