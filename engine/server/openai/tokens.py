"""The bodies and the answers of /tokenize and /detokenize."""

from typing import Annotated, Any, NamedTuple, Self

from pydantic import Field

from tune.engine.errors import RequestError
from tune.engine.frontend.chat.conversation import Conversation
from tune.engine.frontend.params.sampling_params import SamplingParams
from tune.engine.frontend.params.validation import Checked
from tune.engine.frontend.streams import Frontend
from tune.engine.protocol import Json
from tune.engine.server.limits.admission import MAX_BODY_BYTES
from tune.engine.server.openai.bodies import split_off

_HELD_BYTES_PER_TOKEN = 48
_HELD_BYTES_PER_BYTE = 8  # the text, its JSON and the socket's copy


class Content(NamedTuple):
    json: Json
    held_bytes: int


class TokenizeBody(Checked):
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

    def answer(self, frontend: Frontend) -> Content:
        """Text beyond the context is counted too."""
        params = SamplingParams(**self.model_dump(include=set(SamplingParams.model_fields)))
        field = "prompt" if isinstance(self.prompt, str) else "messages"
        tokens = frontend.intake.reader.read(self.prompt, params, field, must_fit=False).token_ids
        written = {
            "count": len(tokens),
            "max_model_len": frontend.info.max_model_len,
            "tokens": tokens,
            "token_strs": map(frontend.tokenizer.token_text, tokens) if self.return_token_strs else None,
        }
        return Content(written, len(tokens) * _HELD_BYTES_PER_TOKEN)


class DetokenizeBody(Checked):
    model: str | None = None
    tokens: Annotated[list[Any], Field(fail_fast=True)]

    @classmethod
    def of(cls, fields: Json) -> Self:
        return cls(**fields)

    def answer(self, frontend: Frontend) -> Content:
        reader = frontend.intake.reader
        if len(self.tokens) > reader.most_tokens:
            raise RequestError("tokens", f"has {len(self.tokens)} tokens; the most is {reader.most_tokens}")
        tokens = reader.token_ids("tokens", self.tokens)
        if (size := sum(len(frontend.tokenizer.token_bytes(token)) for token in tokens)) > MAX_BODY_BYTES:
            raise RequestError("tokens", f"they spell {size} bytes of text; the most is {MAX_BODY_BYTES}")
        return Content({"prompt": frontend.tokenizer.decode(tokens)}, size * _HELD_BYTES_PER_BYTE)
