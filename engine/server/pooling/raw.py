"""The body and the response of /pooling, which returns the plain vectors of any task."""

from tune.engine.frontend.params.validation import RequestModel
from tune.engine.frontend.pooling.params import PoolingParams, PoolingTask
from tune.engine.protocol import Json
from tune.engine.server.dialect.fields import split_off
from tune.engine.server.dialect.interface import RequestContext, ResponseBuilder
from tune.engine.server.pooling.bodies import PromptFields, PromptsBody
from tune.engine.server.pooling.responses import VectorEncoding, VectorsResponseBuilder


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
        generations = self._generations(context, task)
        return VectorsResponseBuilder(
            context.model_name, generations, self._encoding, id_prefix="pool", kind="pooling", key="data"
        )
