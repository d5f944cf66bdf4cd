"""The body and the response of /v1/rerank, which are also those of both versions of Cohere's API."""

import sys
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from tune.engine.config.knobs import Whole
from tune.engine.errors import RequestError
from tune.engine.frontend.params.validation import RequestModel
from tune.engine.frontend.pooling.generation import PoolingGeneration
from tune.engine.frontend.pooling.params import ScoringParams
from tune.engine.frontend.pooling.scores import scores_of
from tune.engine.protocol import Json
from tune.engine.server.dialect.fields import split_off
from tune.engine.server.dialect.interface import RequestContext, ResponseBuilder
from tune.engine.server.pooling.bodies import UNSUPPORTED, PairsBody
from tune.engine.server.pooling.responses import PoolingResponseBuilder


class RerankTexts(RequestModel):
    """The query, and the documents to put in order. An object has its document under `text`."""

    query: str
    documents: list[str | Json]


class RerankOptions(RequestModel):
    """The model, and which results to return."""

    model: str | None = None
    top_n: Whole = Field(0, ge=0)  # 0 is all
    return_documents: bool = True


class RerankBody(PairsBody):
    """The validated body of /v1/rerank."""

    records = (RerankTexts, RerankOptions, ScoringParams)
    unsupported: ClassVar = {
        **UNSUPPORTED,
        "max_chunks_per_doc": (1,),
        "rank_fields": ([], ["text"]),
        "relevant_spans": (),
    }

    def __init__(self, fields: Json) -> None:
        if not isinstance(fields.get("query"), str):
            raise RequestError("query", "expected a string")
        self._take_pairs(fields, "query", "documents")
        self._options = RerankOptions(**split_off(fields, RerankOptions))
        self.model_name = self._options.model

    def prepare(self, context: RequestContext) -> ResponseBuilder:
        generations = self._generations(context)
        documents = self._texts.documents
        context.cost.held_bytes += sum(map(sys.getsizeof, documents))
        return _RerankResponseBuilder(context.model_name, generations, documents, self._options)


class _RerankResponseBuilder(PoolingResponseBuilder):
    """Builds the response of /v1/rerank."""

    def __init__(
        self,
        model_name: str,
        generations: Sequence[PoolingGeneration],
        documents: Sequence[str],
        options: RerankOptions,
    ) -> None:
        super().__init__(model_name, generations)
        self._documents = documents
        self._options = options

    def whole(self) -> Json:
        scores = scores_of(self.generations, len(self._documents))
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])[: self._options.top_n or None]
        return self._framed("rerank", results=(self._result(index, scores[index]) for index in best_first))

    def _result(self, index: int, score: float) -> Json:
        result: Json = {"index": index, "relevance_score": score}
        if self._options.return_documents:
            result["document"] = {"text": self._documents[index]}
        return result
