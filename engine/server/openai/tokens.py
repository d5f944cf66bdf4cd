"""The bodies and the responses of /tokenize and /detokenize."""

from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field

from tune.engine.errors import RequestError
from tune.engine.frontend.async_frontend import AsyncFrontend
from tune.engine.frontend.chat.conversation import Conversation
from tune.engine.frontend.params.sampling_params import SamplingParams
from tune.engine.frontend.params.validation import RequestModel
from tune.engine.protocol import Json
from tune.engine.server.limits.admission import MAX_BODY_BYTES
from tune.engine.server.openai.bodies import split_off

_HELD_BYTES_PER_TOKEN = 48
_HELD_BYTES_PER_BYTE = 8  # the text, its JSON and the socket's copy


class ConversionResult(NamedTuple):
    """The JSON of a response, and the memory that it takes until it is sent."""

    json: Json
    held_bytes: int


class TokenizeBody(RequestModel):
    """The body of /tokenize, with a text or a chat."""

    model: str | None = None
    prompt: Any = None
    return_token_strs: bool = False
    add_special_tokens: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Json | None = None

    @classmethod
    def of(cls, fields: Json) -> Self:
        if "messages" in fields and "prompt" not in fields:
            conversation = Conversation(**split_off(fields, Conversation))
            return cls(prompt=conversation, **fields)
        if not isinstance(fields.get("prompt"), str):
            raise RequestError("prompt", "expected a string, or else messages")
        return cls(**fields)

    def convert(self, frontend: AsyncFrontend) -> ConversionResult:
        """Returns the prompt's tokens, even if they do not fit the context."""
        params = SamplingParams(**self.model_dump(include=set(SamplingParams.model_fields)))
        field = "prompt" if isinstance(self.prompt, str) else "messages"
        prompt_tokenizer = frontend.input_processor.prompt_tokenizer
        tokens = prompt_tokenizer.tokenize(self.prompt, params, field, must_fit=False).token_ids
        written = {
            "count": len(tokens),
            "max_model_len": frontend.info.max_model_len,
            "tokens": tokens,
            "token_strs": map(frontend.tokenizer.token_text, tokens) if self.return_token_strs else None,
        }
        return ConversionResult(written, len(tokens) * _HELD_BYTES_PER_TOKEN)


class DetokenizeBody(RequestModel):
    """The body of /detokenize."""

    model: str | None = None
    tokens: Annotated[list[Any], Field(fail_fast=True)]

    @classmethod
    def of(cls, fields: Json) -> Self:
        return cls(**fields)

    def convert(self, frontend: AsyncFrontend) -> ConversionResult:
        prompt_tokenizer = frontend.input_processor.prompt_tokenizer
        limit = prompt_tokenizer.max_text_tokens
        if len(self.tokens) > limit:
            raise RequestError("tokens", f"has {len(self.tokens)} tokens; the most is {limit}")
        tokens = prompt_tokenizer.checked_ids("tokens", self.tokens)
        size = sum(len(frontend.tokenizer.token_bytes(token)) for token in tokens)
        if size > MAX_BODY_BYTES:
            raise RequestError("tokens", f"they spell {size} bytes of text; the most is {MAX_BODY_BYTES}")
        return ConversionResult({"prompt": frontend.tokenizer.decode(tokens)}, size * _HELD_BYTES_PER_BYTE)
