"""The body and the response of /classify."""

from collections.abc import Sequence

from tune.engine.frontend.pooling.generation import PoolingGeneration
from tune.engine.frontend.pooling.params import PoolingParams
from tune.engine.protocol import Json
from tune.engine.server.dialect.interface import RequestContext, ResponseBuilder
from tune.engine.server.pooling.bodies import PromptFields, PromptsBody
from tune.engine.server.pooling.responses import PoolingResponseBuilder


class ClassifyBody(PromptsBody):
    """The validated body of /classify."""

    records = (PromptFields, PoolingParams)

    def prepare(self, context: RequestContext) -> ResponseBuilder:
        generations = self._generations(context, "classify")
        return _ClassifyResponseBuilder(context.model_name, generations, context.frontend.info.labels)


class _ClassifyResponseBuilder(PoolingResponseBuilder):
    """Builds the response of /classify."""

    def __init__(self, model_name: str, generations: Sequence[PoolingGeneration], labels: Sequence[str]) -> None:
        super().__init__(model_name, generations)
        self._labels = labels

    def whole(self) -> Json:
        data = (
            {
                "index": index,
                "label": self._labels[int(each.vector.argmax())],
                "probs": each.vector.tolist(),
                "num_classes": len(self._labels),
            }
            for index, each in enumerate(self.generations)
        )
        return self._framed("classify", data=data)
