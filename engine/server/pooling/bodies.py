"""What the bodies of these routes share. Some have prompts, and the others pairs of texts."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from pydantic import SkipValidation
from pydantic_core import to_json

from tune.engine.errors import RequestError
from tune.engine.frontend.inputs.processor import Prompt
from tune.engine.frontend.params.validation import RequestModel
from tune.engine.frontend.pooling.generation import PoolingGeneration
from tune.engine.frontend.pooling.pairs import TextPairs
from tune.engine.frontend.pooling.params import PoolingParams, PoolingTask, ScoringParams
from tune.engine.frontend.pooling.processor import PoolingProcessor
from tune.engine.protocol import Json
from tune.engine.server.dialect.fields import MAX_INLINE_CHOICES, split_off, take_texts
from tune.engine.server.dialect.interface import Body, RequestContext
from tune.engine.server.limits.cost import MAX_CHOICES_PER_REQUEST

MAX_RESULT_BYTES = 1 << 27  # of one request's vectors, in float32
MAX_VARIABLE_CHARACTERS = 1 << 20  # of chat_template_kwargs, summed over the prompts, since each is rendered with them
# Fields that would change the answer, with the values that ask for nothing. A route's own fields take precedence.
UNSUPPORTED: Mapping[str, tuple[object, ...]] = {
    # Of vLLM:
    "chat_template": (),
    "late_chunking_params": (),
    "media_io_kwargs": ({},),
    "mm_processor_kwargs": ({},),
    "normalize": (),
    "padding": ("do_not_pad",),
    # Of TEI and Voyage:
    "output_dimension": (),
    "output_dtype": ("float",),
    "prompt_name": (),
    "raw_scores": (False,),
    "top_k": (),
    # Of our other routes:
    "encoding_format": ("float",),
    "instruction": ("",),
    "max_tokens_per_doc": (0,),
    "max_tokens_per_query": (0,),
    "stream": (False,),
    "tools": ([],),
    "top_n": (0,),
}


class PromptFields(RequestModel):
    """The fields that name the model and hold the prompts. Those are checked as they are tokenized."""

    model: str | None = None
    input: SkipValidation[str | list[str] | list[int] | list[list[int]] | None] = None
    messages: SkipValidation[list[Json] | list[list[Json]] | None] = None
    add_generation_prompt: bool = False


class PromptsBody(Body):
    """A body with texts, token ids or chats, each of which gets its own result."""

    unsupported: ClassVar = UNSUPPORTED

    def __init__(self, fields: Json) -> None:
        """Removes the fields that it reads."""
        self._field = "messages" if "messages" in fields else "input"
        if self._field == "messages" and "input" in fields:
            raise RequestError("messages", "cannot be combined with input")
        if not isinstance(fields.get("messages", []), list):
            raise RequestError("messages", "expected a list of messages, or a list of such lists")
        given = take_texts(fields, self._field)
        _check_count(len(given), self._field)
        options = PromptFields(**split_off(fields, PromptFields))
        self._prompts = [self._as_prompt(each, options.add_generation_prompt) for each in given]
        self._params = PoolingParams(**split_off(fields, PoolingParams))
        _check_variables(self._params, len(given))
        self.model_name = options.model
        self.num_choices = len(given)
        has_chats = any(isinstance(each, dict) for each in self._prompts)
        self.is_slow_to_prepare = has_chats or len(given) > MAX_INLINE_CHOICES

    def _as_prompt(self, given: Prompt, add_generation_prompt: bool) -> Prompt:
        if self._field == "messages" or (isinstance(given, list) and given and isinstance(given[0], dict)):
            return {"messages": given, "add_generation_prompt": add_generation_prompt}
        if add_generation_prompt:
            raise RequestError("add_generation_prompt", "applies only to a chat")
        return given

    def _generations(self, context: RequestContext, task: PoolingTask) -> list[PoolingGeneration]:
        generations = PoolingProcessor(context.frontend.input_processor).prepare_each(
            self._prompts, self._params, context.adapter, task=task, field=self._field, group=context.group
        )
        return context.cost.counted(_within_result_limit(generations, self._field), self._field)


class PairsBody(Body):
    """A body with queries and documents."""

    unsupported: ClassVar = UNSUPPORTED
    is_slow_to_prepare = True  # each pair may go through a chat template

    def _take_pairs(self, fields: Json, query_field: str, document_field: str) -> None:
        """Removes the texts and the params from `fields`."""
        queries, documents = (_texts(fields.pop(name, None), name) for name in (query_field, document_field))
        self._texts = TextPairs.of(queries, documents, query_field, document_field)
        self._params = ScoringParams(**split_off(fields, ScoringParams))
        _check_variables(self._params, len(documents))
        self.num_choices = len(documents)

    def _generations(self, context: RequestContext) -> list[PoolingGeneration]:
        processor = PoolingProcessor(context.frontend.input_processor)
        generations = processor.prepare_pairs(self._texts, self._params, context.adapter, group=context.group)
        field = self._texts.document_field
        return context.cost.counted(_within_result_limit(generations, field), field)


def _texts(given: object, field: str) -> list[str]:
    """Reads one text or several. Each is a string, or an object that has it under `text`."""
    entries = given if isinstance(given, list) else [given]
    _check_count(len(entries), field)
    texts = [each.get("text") if isinstance(each, dict) else each for each in entries]
    if not all(isinstance(each, str) for each in texts):
        raise RequestError(field, 'expected a string or {"text": STRING}, or a list of those')
    return list(map(str, texts))


def _check_count(count: int, field: str) -> None:
    if count > MAX_CHOICES_PER_REQUEST:
        raise RequestError(field, f"has more than {MAX_CHOICES_PER_REQUEST} texts")


def _check_variables(params: PoolingParams, num_prompts: int) -> None:
    size = len(to_json(params.chat_template_kwargs or {}))
    if size * num_prompts > MAX_VARIABLE_CHARACTERS:
        raise RequestError(
            "chat_template_kwargs",
            f"{size} characters for each of {num_prompts} prompts are more than {MAX_VARIABLE_CHARACTERS} in all; "
            "split the request",
        )


def _within_result_limit(generations: Iterator[PoolingGeneration], field: str) -> Iterator[PoolingGeneration]:
    size_bytes = 0
    for generation in generations:
        size_bytes += generation.result_bytes
        if size_bytes > MAX_RESULT_BYTES:
            raise RequestError(field, f"its vectors would take more than {MAX_RESULT_BYTES} bytes; split the request")
        yield generation
