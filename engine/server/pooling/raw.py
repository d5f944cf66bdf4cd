"""The body and the response of /pooling, which returns the plain vectors of any task."""

from collections.abc import Sequence

from tune.engine.frontend.params.validation import RequestModel
from tune.engine.frontend.pooling.generation import PoolingGeneration
from tune.engine.frontend.pooling.params import PoolingParams, PoolingTask
from tune.engine.protocol import Json
from tune.engine.server.dialect.fields import split_off
from tune.engine.server.dialect.interface import RequestContext, ResponseBuilder
from tune.engine.server.pooling.bodies import PromptFields, PromptsBody
from tune.engine.server.pooling.responses import PoolingResponseBuilder, VectorEncoding


class TaskField(RequestModel):
    """What to compute. By default, a classifier classifies and any other model embeds."""

    task: PoolingTask | None = None


class PoolingBody(PromptsBody):
    """The validated body of /pooling."""

    records = (PromptFields, PoolingParams, VectorEncoding, TaskField)

    def __init__(self, fields: Json) -> None:
        super().__init__(fields)
        self._task = TaskField(**split_off(fields, TaskField)).task
        self._encoding = VectorEncoding(**fields)

    def prepare(self, context: RequestContext) -> ResponseBuilder:
        task = self._task or ("classify" if context.frontend.info.labels else "embed")
        return _VectorsResponseBuilder(context.model_name, self._generations(context, task), self._encoding)


class _VectorsResponseBuilder(PoolingResponseBuilder):
    """Builds the response of /pooling."""

    def __init__(self, model_name: str, generations: Sequence[PoolingGeneration], encoding: VectorEncoding) -> None:
        super().__init__(model_name, generations)
        self._encoding = encoding

    def whole(self) -> Json:
        data = (
            {"object": "pooling", "index": index, "data": self._encoding.written(each.vector)}
            for index, each in enumerate(self.generations)
        )
        return self._framed("pool", data=data)
