"""Runs a workload's requests on an engine in this process. Their fields are read as the server would read them."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from tune.engine import LLM, SamplingParams
from tune.engine.errors import ConfigError, RequestError
from tune.engine.frontend.pooling.params import PoolingParams, ScoringParams
from tune.engine.server.dialect.fields import drop_labels, field_names, split_off
from tune.engine.server.dialect.interface import RequestBody
from tune.engine.server.openai.bodies import ChatBody, CompletionBody
from tune.engine.server.pooling.classify import ClassifyBody
from tune.engine.server.pooling.embeddings import EmbeddingBody
from tune.engine.server.pooling.rerank import RerankBody
from tune.tuner.recipe.schema import Task
from tune.tuner.workload.prompts import Prompts
from tune.tuner.workload.sample import Sample

_BODY_TYPES: dict[Task, type[RequestBody]] = {"embed": EmbeddingBody, "rerank": RerankBody, "classify": ClassifyBody}
# A round has the texts of this many full batches. Only its last step is short of work.
_BATCHES_PER_ROUND = 4


class Counts(NamedTuple):
    """What a finished request had."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int
    num_texts: int


class OfflineRequests(Protocol):
    """Requests with fresh prompts, which are ready to be timed."""

    def run(self) -> Iterator[list[Counts]]:
        """Yields the requests that finish together, as they do. Raises ConfigError if the engine refuses one."""


def requests_for(llm: LLM, samples: Sequence[Sample], task: Task) -> OfflineRequests:
    with _refusals_as_config_errors():
        return _Generations(llm, samples) if task == "generate" else _Texts(llm, samples, task)


class _Generations:
    """Requests for answers. The engine gets all at once."""

    def __init__(self, llm: LLM, samples: Sequence[Sample]) -> None:
        self._llm = llm
        self._prompts: list[Any] = []
        self._params: list[SamplingParams] = []
        self._adapters: list[str | None] = []
        maker = Prompts(llm.info.vocab_size)
        for sample in samples:
            body_type = ChatBody if isinstance(sample.content, list) else CompletionBody
            fields = {"temperature": 0, "max_tokens": sample.output_len, "ignore_eos": True}
            fields |= _known_fields(sample, body_type)
            body = body_type(fields | {body_type.prompt_field: maker.make(sample), "cache_salt": maker.salt(sample)})
            self._prompts += body.prompts
            self._params.append(body.params)
            self._adapters.append(_adapter(llm, body.model_name))

    def run(self) -> Iterator[list[Counts]]:
        with _refusals_as_config_errors():
            for _, output in self._llm.as_completed(self._prompts, self._params, self._adapters):
                counts = Counts(
                    input_tokens=len(output.prompt_token_ids),
                    output_tokens=len(output.outputs[0].token_ids),
                    cached_tokens=output.num_cached_tokens,
                    num_texts=0,
                )
                yield [counts]


class _Round(NamedTuple):
    """Requests with equal fields, whose texts go to the engine in one call."""

    sizes: list[int]  # the number of texts in each request
    texts: list[str]
    queries: list[str]  # for each text, if they are reranked
    params: PoolingParams
    adapter: str | None


class _Texts:
    """Requests to embed, rerank or classify. `LLM` returns a call's results together, so they go in rounds."""

    def __init__(self, llm: LLM, samples: Sequence[Sample], task: Task) -> None:
        self._llm = llm
        self._task = task
        self._maker = Prompts(vocab_size=None)
        self._rounds = [self._round_of(each) for each in self._in_rounds(samples)]

    def run(self) -> Iterator[list[Counts]]:
        for each in self._rounds:
            with _refusals_as_config_errors():
                outputs = iter(self._call(each))
            requests = (list(itertools.islice(outputs, size)) for size in each.sizes)
            yield [
                Counts(
                    input_tokens=sum(len(text.prompt_token_ids) for text in request),
                    output_tokens=0,
                    cached_tokens=sum(text.num_cached_tokens for text in request),
                    num_texts=len(request),
                )
                for request in requests
            ]

    def _in_rounds(self, samples: Sequence[Sample]) -> Iterator[list[Sample]]:
        texts_per_round = _BATCHES_PER_ROUND * self._llm.config.scheduler.max_num_seqs
        # Each pass through a file has a salt of its own.
        for _, alike in itertools.groupby(samples, key=lambda sample: (sample.fields, sample.repeat)):
            requests = list(alike)
            step = max(1, texts_per_round // len(requests[0].texts))
            yield from (requests[start : start + step] for start in range(0, len(requests), step))

    def _round_of(self, samples: list[Sample]) -> _Round:
        fields = _known_fields(samples[0], _BODY_TYPES[self._task])
        params_type = ScoringParams if self._task == "rerank" else PoolingParams
        settings = {"truncate_prompt_tokens": -1, "cache_salt": self._maker.salt(samples[0])}
        made = _Round(
            sizes=[len(sample.texts) for sample in samples],
            texts=[],
            queries=[],
            params=params_type(**settings | split_off(fields, params_type)),
            adapter=_adapter(self._llm, fields.get("model")),
        )
        for sample in samples:
            texts = self._maker.make_texts(sample)
            if sample.query:
                query = texts.pop(0)
                made.queries.extend([query] * len(texts))
            made.texts.extend(texts)
        return made

    def _call(self, each: _Round) -> Sequence[Any]:
        options: dict[str, Any] = {"pooling_params": each.params, "lora_request": each.adapter, "use_tqdm": False}
        if self._task == "rerank":
            return self._llm.score(each.queries, each.texts, **options)
        if self._task == "classify":
            return self._llm.classify(each.texts, **options)
        return self._llm.embed(each.texts, **options)


def _known_fields(sample: Sample, body_type: type[RequestBody]) -> dict[str, Any]:
    """Returns a request's own fields, without the nulls and the labels that the server would drop."""
    fields = {name: value for name, value in (sample.fields or {}).items() if value is not None}
    drop_labels(fields, field_names(body_type.records), body_type.unsupported)
    return fields


def _adapter(llm: LLM, model_name: str | None) -> str | None:
    return model_name if model_name in llm.config.lora.adapters else None


@contextlib.contextmanager
def _refusals_as_config_errors() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise ConfigError(f"the engine refused a request of this workload: {error}") from error
