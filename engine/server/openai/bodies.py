"""Request bodies of the OpenAI API, with vLLM's additions. A field is honoured or refused, never ignored."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal

from pydantic import Field
from pydantic_core import from_json

from tune.engine.errors import RequestError
from tune.engine.frontend.chat.conversation import Conversation
from tune.engine.frontend.inputs.processor import Prompt
from tune.engine.frontend.params.sampling_params import SamplingParams
from tune.engine.frontend.params.validation import RequestModel, StrictModel
from tune.engine.protocol import Json
from tune.engine.server.limits.cost import MAX_CHOICES_PER_REQUEST

# Parsing holds the GIL, for a time that goes mostly into arrays and objects.
MAX_BRACKETS = 1 << 18
# Beyond these, even a small body is prepared on a thread.
MAX_INLINE_CHOICES = 16
_MAX_INLINE_STOP_CHARACTERS = 256

# Fields that are not implemented, with the values that ask for nothing. Clients often send those.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "audio": (),
    "best_of": (1,),
    "chat_template": (),
    "documents": ([],),
    "function_call": ("none",),
    "functions": ([],),
    "include_reasoning": (True,),
    "logits_processors": ([],),
    "mm_processor_kwargs": ({},),
    "modalities": (["text"],),
    "multi_modal_data": ({},),
    "prediction": (),
    "prompt_embeds": (),
    "service_tier": ("auto", "default"),
    "spaces_between_special_tokens": (False, True),  # it has no effect on the tokenizers that can be loaded
    "store": (False,),
    "suffix": ("",),
    "verbosity": ("medium",),
    "web_search_options": (),
}
# These describe the caller to OpenAI, or pick one of its backends, and say nothing about the output.
_LABELS = (
    "user",
    "metadata",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "guided_decoding_backend",
)
_GUIDED = {f"guided_{kind}": kind for kind in ("json", "regex", "choice", "grammar")}


def read_fields(raw: bytes) -> Json:
    """Parses a body, and refuses unsupported fields. Nulls are dropped, since they mean the default."""
    if len(raw) > MAX_BRACKETS and raw.count(b"[") + raw.count(b"{") > MAX_BRACKETS:
        raise RequestError("body", f"has more than {MAX_BRACKETS} of the characters [ and {{")
    try:
        body = from_json(raw, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise RequestError("body", f"not valid JSON, or nested more than 200 deep: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("body", "expected a JSON object")
    fields = {name: value for name, value in body.items() if value is not None and name not in _LABELS}
    for name in fields.keys() & _UNSUPPORTED.keys():
        value = fields.pop(name)
        if value not in _UNSUPPORTED[name] and not (name == "best_of" and value == fields.get("n")):
            raise RequestError(name, "is not supported by this server")
    return fields


def split_off(fields: Json, kind: type[RequestModel]) -> Json:
    """Removes the fields of `kind` from `fields`, and returns them."""
    return {name: fields.pop(name) for name in fields.keys() & kind.model_fields.keys()}


def take_texts(fields: Json, name: str) -> list[Prompt]:
    """Removes the field `name`, which holds one prompt or several, and returns them as a list."""
    given = fields.pop(name, None)
    if not isinstance(given, str | list):
        raise RequestError(name, "expected a string, a list of token ids, or a list of either")
    if isinstance(given, list) and given and all(isinstance(each, str | list) for each in given):
        return given
    return [given]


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
    """The fields of a body that concern the server rather than the engine."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    return_tokens_as_token_ids: bool = False

    @classmethod
    def _known_fields(cls) -> list[str]:
        return [*cls.model_fields, *SamplingParams.model_fields, *Conversation.model_fields, *_GUIDED]


class GenerationBody(ABC):
    """The validated body of a completion or chat request: its prompts, its sampling params and the server's options."""

    prompt_field: ClassVar[str]
    defaults: ClassVar[Json] = {}

    def __init__(self, fields: Json) -> None:
        self.prompts = self._take_prompts(fields)
        settings = self.defaults | split_off(fields, SamplingParams)
        guided = {name: {_GUIDED[name]: fields.pop(name)} for name in fields.keys() & _GUIDED.keys()}
        self.options = GenerationOptions(**fields)

        # A structured output can be asked for under several names. Errors use the one that the client did.
        structured = guided | _take_structured_outputs(settings) | _from_response_format(self.options.response_format)
        self.structured_field, *others = sorted(structured) or ["structured_outputs"]
        if others:
            raise RequestError(self.structured_field, f"cannot be combined with {others[0]}")
        try:
            self.params = SamplingParams(**settings, structured_outputs=structured.get(self.structured_field))
        except RequestError as error:
            if self.structured_field not in _GUIDED or not str(error.field).startswith("structured_outputs"):
                raise
            raise RequestError(self.structured_field, error.reason) from None

        self.num_choices = len(self.prompts) * self.params.n
        if self.num_choices > MAX_CHOICES_PER_REQUEST:
            raise RequestError("prompt", f"the number of prompts times n is more than {MAX_CHOICES_PER_REQUEST}")
        self.params.check_rule_size(self.num_choices)

    @property
    def is_slow_to_prepare(self) -> bool:
        """Whether it must be prepared on a thread, even if it is small."""
        params = self.params
        has_long_stops = sum(map(len, params.stop or ())) > _MAX_INLINE_STOP_CHARACTERS
        is_large = self.num_choices > MAX_INLINE_CHOICES or has_long_stops
        return bool(params.structured_outputs or params.bad_words or params.echo or is_large)

    @abstractmethod
    def _take_prompts(self, fields: Json) -> list[Prompt]:
        """Removes the fields that make up the prompts, and returns those."""


def _take_structured_outputs(settings: Json) -> Json:
    if "structured_outputs" not in settings:
        return {}
    given = settings.pop("structured_outputs")
    if isinstance(given, dict):  # vLLM's clients send its whole record, mostly unset
        given = {name: value for name, value in given.items() if value not in (None, False)}
    return {"structured_outputs": given}


def _from_response_format(wanted: ResponseFormat | None) -> Json:
    if wanted is None or wanted.type == "text":
        return {}
    if wanted.type == "json_schema" and wanted.json_schema is None:
        raise RequestError("response_format.json_schema", "is required for the type json_schema")
    schema = wanted.json_schema.schema_ if wanted.json_schema else {"type": "object"}
    return {"response_format": {"json": schema}}


class CompletionBody(GenerationBody):
    """The body of /v1/completions."""

    prompt_field = "prompt"

    def _take_prompts(self, fields: Json) -> list[Prompt]:
        return take_texts(fields, "prompt")


class ChatBody(GenerationBody):
    """The body of /v1/chat/completions."""

    prompt_field = "messages"
    defaults: ClassVar[Json] = {"max_tokens": None}

    def _take_prompts(self, fields: Json) -> list[Prompt]:
        if fields.pop("echo", False):
            raise RequestError("echo", "is not supported in a chat")
        if fields.get("max_tokens") == 0:
            raise RequestError("max_tokens", "must be at least 1 in a chat")
        effort = fields.pop("reasoning_effort", None)
        variables = fields.get("chat_template_kwargs", {})
        if effort is not None and isinstance(variables, dict):
            implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
            fields["chat_template_kwargs"] = implied | variables
        return [Conversation(**split_off(fields, Conversation))]
