"""The fields of a completion or chat request that concern the server rather than the engine."""

from typing import Any, Literal

from pydantic import Field

from tune.engine.config.knobs import Whole
from tune.engine.frontend.params.validation import RequestModel, StrictModel
from tune.engine.protocol import Json


class StreamOptions(StrictModel):
    """A body's `stream_options`."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: Literal[False] | None = None  # chunks are never padded


class NamedSchema(StrictModel):
    """A body's `response_format.json_schema`."""

    name: str | None = None
    description: str | None = None
    schema_: Json = Field(alias="schema")
    strict: bool | None = None  # every schema is enforced


class ResponseFormat(StrictModel):
    """A body's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class GenerationOptions(RequestModel):
    """Those that completions and chats share."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    return_tokens_as_token_ids: bool = False
    best_of: Whole | None = None  # only if it is n
    # vLLM's older names for the kinds of `structured_outputs`.
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    guided_grammar: Any = None


class ChatOptions(GenerationOptions):
    """Those of a chat."""

    reasoning_effort: str | None = Field(None, max_length=64)
    include_reasoning: bool = True


class CompletionPrompt(StrictModel):
    """The `prompt` of a completion. This record only describes it, since a long one is checked as it is tokenized."""

    prompt: str | list[int] | list[str] | list[list[int]]
