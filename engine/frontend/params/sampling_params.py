"""What a caller may ask of a generation, in Python or over HTTP."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, model_validator

from tune.engine.config.knobs import Number, Whole
from tune.engine.errors import RequestError
from tune.engine.frontend.params.validation import RequestModel
from tune.engine.protocol import MAX_LOGPROBS

MAX_CHOICES = 128
MAX_RULE_ENTRIES = 1 << 18  # the core sets up each entry for each choice, while other requests wait


def _as_list(value: object) -> object:
    if isinstance(value, str):
        return [value] if value else []
    return value


def _encodable(text: str) -> str:
    """Refuses lone surrogates, which JSON can spell and UTF-8 cannot."""
    text.encode()
    return text


Phrase = Annotated[str, Field(min_length=1, max_length=1024), AfterValidator(_encodable)]
TokenIds = Annotated[list[Whole], Field(fail_fast=True)]


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """A constraint on the output's format. Exactly one of the first five fields is given."""

    json: Any = None  # a JSON Schema, as a dict or as text
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None  # Lark or GBNF
    disable_any_whitespace: bool = False


class SamplingParams(RequestModel):
    """How to sample, when to stop and what to return. docs/api.md explains these names of OpenAI and vLLM."""

    model_config = ConfigDict(frozen=False)

    # None is the value in the model's generation_config.json, or else the one that changes nothing.
    temperature: Number | None = Field(None, ge=0, le=1e6)
    top_p: Number | None = Field(None, ge=0, le=1)
    top_k: Whole | None = Field(None, ge=-1)
    min_p: Number | None = Field(None, ge=0, le=1)
    repetition_penalty: Number | None = Field(None, ge=0.01, le=100)

    n: Whole = Field(1, ge=1, le=MAX_CHOICES)
    seed: Whole | None = Field(None, ge=-(2**63), lt=2**64)
    use_beam_search: bool = False
    length_penalty: Number = Field(1.0, ge=-10, le=10)

    frequency_penalty: Number = Field(0.0, ge=-2, le=2)
    presence_penalty: Number = Field(0.0, ge=-2, le=2)
    logit_bias: dict[Whole, Annotated[Number, Field(ge=-100, le=100)]] | None = None
    allowed_token_ids: TokenIds | None = Field(None, min_length=1, max_length=MAX_RULE_ENTRIES)
    bad_words: list[Phrase] | None = Field(None, max_length=1024)
    structured_outputs: StructuredOutputsParams | None = None

    min_tokens: Whole = Field(0, ge=0)
    max_tokens: Whole | None = Field(16, ge=0)  # None is the model's max_new_tokens, or the rest of the context
    max_completion_tokens: Whole | None = Field(None, ge=1)  # replaces max_tokens
    thinking_token_budget: Whole | None = Field(None, ge=-1)  # the most tokens of a chat's reasoning; -1 is any
    stop: Annotated[list[Phrase], Field(max_length=64), BeforeValidator(_as_list)] | None = None
    stop_token_ids: TokenIds | None = Field(None, max_length=1024)
    ignore_eos: bool = False

    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    top_logprobs: Whole | None = Field(None, ge=0, le=MAX_LOGPROBS)  # beside logprobs=True, as in OpenAI's chat
    prompt_logprobs: Whole | None = Field(None, ge=0, le=MAX_LOGPROBS)
    logprob_token_ids: TokenIds | None = Field(None, max_length=MAX_LOGPROBS)  # to list instead of the likeliest
    return_token_ids: bool = False  # over HTTP; in Python they are always returned

    truncate_prompt_tokens: Whole | None = Field(None, ge=-1)
    truncation_side: Literal["left", "right"] | None = None  # that is cut off
    add_special_tokens: bool | None = None  # None is yes for a plain prompt, and no for a chat
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    priority: Whole = Field(0, ge=-(2**63), lt=2**63)
    cache_salt: Annotated[str, Field(max_length=1024), AfterValidator(_encodable)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _read_openai_spellings(cls, fields: dict[str, Any]) -> dict[str, Any]:
        bias = fields.get("logit_bias")
        if isinstance(bias, dict) and len(bias) > MAX_RULE_ENTRIES:  # before time goes into validating each entry
            raise RequestError("logit_bias", f"has {len(bias)} entries; the most is {MAX_RULE_ENTRIES}")
        if isinstance(fields.get("logprobs"), bool):
            return fields | {"logprobs": 0 if fields["logprobs"] else None}
        return fields

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.top_logprobs and self.logprobs is None:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        if self.logprob_token_ids and self.logprobs is None:
            raise RequestError("logprob_token_ids", "needs logprobs")
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens", "expected a positive number, or -1 for all that fit")
        if self.length_penalty != 1 and not self.use_beam_search:
            raise RequestError("length_penalty", "needs use_beam_search")
        if self.use_beam_search:
            self._check_beam_search()
        self.check_rule_size(self.n)
        return self

    def _check_beam_search(self) -> None:
        for field in _NOT_WITH_BEAMS:
            value = getattr(self, field)
            is_neutral = not value or (field == "repetition_penalty" and value == 1)
            if not is_neutral:
                raise RequestError(field, "cannot be combined with beam search")

    def check_rule_size(self, num_choices: int) -> None:
        """Refuses biases, bans and stop tokens that would take too long to set up for so many choices."""
        for field, size in self._rule_sizes().items():
            if size * num_choices > MAX_RULE_ENTRIES:
                raise RequestError(field, f"its size of {size} times {num_choices} answers exceeds {MAX_RULE_ENTRIES}")

    @property
    def num_rule_entries(self) -> int:
        return sum(self._rule_sizes().values())

    def _rule_sizes(self) -> dict[str, int]:
        return {
            "logit_bias": len(self.logit_bias or ()),
            "allowed_token_ids": len(self.allowed_token_ids or ()),
            "stop_token_ids": len(self.stop_token_ids or ()),
            "bad_words": sum(map(len, self.bad_words or ())),
        }

    def __setattr__(self, name: str, value: object) -> None:
        """Validates the params as they would be after the change, and leaves them alone if that fails."""
        checked = type(self)(**dict(self) | {name: value})
        self.__dict__[name] = getattr(checked, name)

    @property
    def num_logprobs(self) -> int | None:
        """How many other tokens are listed at each position, if logprobs are wanted."""
        if self.logprob_token_ids:
            return len(self.logprob_token_ids)
        return None if self.logprobs is None else max(self.logprobs, self.top_logprobs or 0)

    @property
    def num_prompt_logprobs(self) -> int | None:
        return self.num_logprobs if self.echo and self.prompt_logprobs is None else self.prompt_logprobs

    def changed(self, **fields: Any) -> Self:
        """Returns params with the given fields replaced. A field that is given as None stays as it is."""
        given = {name: value for name, value in fields.items() if value is not None}
        return type(self)(**dict(self) | given) if given else self


_NOT_WITH_BEAMS = (
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "structured_outputs",
    "min_tokens",
    "thinking_token_budget",
    "logprob_token_ids",
    "stop",
)


@dataclass(frozen=True)
class BeamSearchParams:
    """The settings of LLM.beam_search, as in vLLM."""

    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # has no effect, as in vLLM
    length_penalty: float = 1.0
