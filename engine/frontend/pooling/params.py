"""What a caller may ask of an embedding, a classification or a score. docs/retrieval.md explains these names."""

from typing import Annotated, Any, Literal

from pydantic import Field

from tune.engine.config.knobs import Whole
from tune.engine.errors import RequestError
from tune.engine.frontend.params.sampling_params import SamplingParams
from tune.engine.frontend.params.validation import RequestModel

PoolingTask = Literal["embed", "classify", "token_embed"]


class PoolingParams(RequestModel):
    """The settings of a request that embeds or classifies, under the names of OpenAI and vLLM."""

    dimensions: Annotated[Whole, Field(ge=1)] | None = None
    use_activation: bool | None = None  # an embedding's is normalising. None is what the model declares.
    truncate_prompt_tokens: Whole | None = None
    truncation_side: Literal["left", "right"] | None = None  # that is cut
    add_special_tokens: bool | None = None  # None is yes for a text, and no for a chat
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    priority: Whole = 0
    cache_salt: str | None = None

    def for_prompt(self) -> SamplingParams:
        """Returns the settings that a generation has too, in the form in which the input processor takes them."""
        shared = PoolingParams.model_fields.keys() & SamplingParams.model_fields.keys()
        return SamplingParams(**{name: getattr(self, name) for name in shared})


class ScoringParams(PoolingParams):
    """The settings of a request that scores documents against queries."""

    max_tokens_per_query: Whole = Field(0, ge=0)  # 0 is no limit
    max_tokens_per_doc: Whole = Field(0, ge=0)
    instruction: str | None = None  # a variable of the chat template

    @property
    def template_variables(self) -> dict[str, Any]:
        instruction = {} if self.instruction is None else {"instruction": self.instruction}
        return instruction | (self.chat_template_kwargs or {})

    def refuse_template_settings(self) -> None:
        """Raises for a setting that a model would ignore whose pairs go through no chat template."""
        for name in ("instruction", "chat_template_kwargs"):
            if getattr(self, name):
                raise RequestError(name, "applies only to a reranker whose chat template takes a query and a document")


def checked(params: object) -> PoolingParams:
    """Returns what a caller in Python has passed as `pooling_params`."""
    if params is not None and not isinstance(params, PoolingParams):
        raise RequestError("pooling_params", f"expected PoolingParams, got {type(params).__name__}")
    return params or PoolingParams()
