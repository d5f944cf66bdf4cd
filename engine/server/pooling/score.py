"""The body and the response of /v1/score."""

from collections.abc import Sequence

from tune.engine.errors import RequestError
from tune.engine.frontend.params.validation import RequestModel
from tune.engine.frontend.pooling.generation import PoolingGeneration
from tune.engine.frontend.pooling.params import ScoringParams
from tune.engine.frontend.pooling.scores import scores_of
from tune.engine.protocol import Json
from tune.engine.server.dialect.interface import RequestContext, ResponseBuilder
from tune.engine.server.pooling.bodies import PairsBody
from tune.engine.server.pooling.responses import PoolingResponseBuilder

_SPELLINGS = (("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2"))
_Texts = str | list[str] | None


class ScoreFields(RequestModel):
    """The fields that name the model and hold the texts. A body has one of the four spellings of the two sides."""

    model: str | None = None
    queries: _Texts = None
    documents: _Texts = None
    items: _Texts = None
    text_1: _Texts = None
    text_2: _Texts = None
    data_1: _Texts = None
    data_2: _Texts = None


class ScoreBody(PairsBody):
    """The validated body of /v1/score."""

    records = (ScoreFields, ScoringParams)

    def __init__(self, fields: Json) -> None:
        sides = max(_SPELLINGS, key=lambda names: len(fields.keys() & names))
        self._take_pairs(fields, *sides)
        if of_other_spellings := fields.keys() - {"model"}:
            raise RequestError(min(of_other_spellings), f"cannot be combined with {sides[0]} and {sides[1]}")
        self.model_name = ScoreFields(**fields).model

    def prepare(self, context: RequestContext) -> ResponseBuilder:
        return _ScoreResponseBuilder(context.model_name, self._generations(context), len(self._texts.documents))


class _ScoreResponseBuilder(PoolingResponseBuilder):
    """Builds the response of /v1/score."""

    def __init__(self, model_name: str, generations: Sequence[PoolingGeneration], num_pairs: int) -> None:
        super().__init__(model_name, generations)
        self._num_pairs = num_pairs

    def whole(self) -> Json:
        scores = scores_of(self.generations, self._num_pairs)
        data = [{"object": "score", "index": index, "score": score} for index, score in enumerate(scores)]
        return self._framed("score", data=data)
