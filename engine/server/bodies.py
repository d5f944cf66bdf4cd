"""Request bodies of the OpenAI API. A field is honoured or refused, never ignored."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tune.engine.errors import RequestError
from tune.engine.frontend.intake import Prompt
from tune.engine.frontend.sampling_params import SamplingParams
from tune.engine.knobs import describe, nearest

# Fields that are not implemented, with the values that ask for nothing. Clients often send those.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "prompt_logprobs": (),
    "logit_bias": ({},),
    "frequency_penalty": (0, 0.0),
    "presence_penalty": (0, 0.0),
    "repetition_penalty": (1, 1.0),
    "min_p": (0, 0.0),
    "min_tokens": (0,),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "tools": ([],),
    "tool_choice": ("none",),
    "store": (False,),
}


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class StreamOptions(_Strict):
    include_usage: bool | None = None


class Body(_Strict):
    """As in OpenAI's API, null means the default."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    max_tokens: int | None = None
    stop: str | list[Any] | None = None
    stop_token_ids: list[Any] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    priority: int | None = None
    cache_salt: str | None = None
    return_token_ids: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    user: str | None = None

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            body = cls.model_validate_json(raw)
        except ValidationError as error:
            first = error.errors()[0]
            # The branches of a union show up in the location, and are no part of the field's name.
            path = [str(part) for part in first["loc"] if part not in ("str", "list[any]")]
            raise RequestError(".".join(path)[:80] or "body", describe(first)) from None
        for name, value in (body.model_extra or {}).items():
            if value is None or any(type(value) is type(idle) and value == idle for idle in _UNSUPPORTED.get(name, ())):
                continue
            if name in _UNSUPPORTED:
                raise RequestError(name, "is not supported by this server")
            guess = nearest(name[:80], cls.model_fields, 0.8)
            raise RequestError(
                name[:80], "is not a field of this request" + (f"; did you mean {guess}?" if guess else "")
            )
        return body

    def to_prompt(self) -> Prompt:
        raise NotImplementedError

    def to_params(self) -> SamplingParams:
        return SamplingParams(**self._sampling_fields())

    def _sampling_fields(self) -> dict[str, Any]:
        return {
            name: value for name in SamplingParams.__dataclass_fields__ if (value := getattr(self, name)) is not None
        }


class CompletionBody(Body):
    prompt: str | list[Any]

    def to_prompt(self) -> Prompt:
        prompt = self.prompt
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise RequestError("prompt", "several prompts in one request are not supported; send one request each")
            prompt = prompt[0]
        return {"prompt": prompt, "cache_salt": self.cache_salt}


class ChatMessage(BaseModel):
    """Further keys go to the chat template, since clients send back the messages that they received."""

    model_config = ConfigDict(strict=True, extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Any] | None = None


class ChatBody(Body):
    messages: list[ChatMessage] = Field(fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)

    def to_prompt(self) -> Prompt:
        messages = [message.model_dump(exclude_none=True) for message in self.messages]
        for message in messages:
            if message["role"] == "developer":  # OpenAI's newer name, which open models were not trained on
                message["role"] = "system"
        return {"messages": messages, "cache_salt": self.cache_salt}

    def _sampling_fields(self) -> dict[str, Any]:
        return super()._sampling_fields() | {"max_tokens": self.max_completion_tokens or self.max_tokens}
