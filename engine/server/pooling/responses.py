"""What the responses of these routes share: their frame, and the ways to write a vector."""

import base64
import time
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tune.engine.frontend.params.validation import RequestModel
from tune.engine.frontend.pooling.generation import PoolingGeneration
from tune.engine.protocol import Json
from tune.engine.server.dialect.interface import ResponseBuilder


class PoolingResponseBuilder(ResponseBuilder):
    """A builder for generations that give vectors."""

    generations: Sequence[PoolingGeneration]

    def __init__(self, model_name: str, generations: Sequence[PoolingGeneration]) -> None:
        self.generations = generations
        self._model_name = model_name

    def _framed(self, id_prefix: str, **results: object) -> Json:
        tokens = sum(len(each.prompt_token_ids) for each in self.generations)
        return {
            "id": f"{id_prefix}-{self.generations[0].id}",
            "object": "list",
            "created": int(time.time()),
            "model": self._model_name,
            **results,
            "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
        }


class VectorEncoding(RequestModel):
    """The fields that say how a response writes its vectors."""

    encoding_format: Literal["float", "base64"] = "float"
    # These two apply to base64.
    embed_dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"

    def written(self, values: NDArray[np.float32]) -> object:
        """Returns a vector's JSON. The rows of a matrix are left to be written one by one."""
        if self.encoding_format == "float":
            return values.tolist() if values.ndim == 1 else (row.tolist() for row in values)
        order: Literal[">", "<"] = ">" if self.endianness == "big" else "<"
        if self.embed_dtype == "bfloat16":  # the upper half of a float32, rounded to the nearest even
            bits = values.view(np.uint32)
            raw = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(f"{order}u2").tobytes()
        else:
            raw = values.astype(np.dtype(self.embed_dtype).newbyteorder(order)).tobytes()
        return base64.b64encode(raw).decode()


class VectorsResponseBuilder(PoolingResponseBuilder):
    """Builds a list of objects of one `kind`, each with a prompt's vector under `key`."""

    def __init__(
        self,
        model_name: str,
        generations: Sequence[PoolingGeneration],
        encoding: VectorEncoding,
        *,
        id_prefix: str,
        kind: str,
        key: str,
    ) -> None:
        super().__init__(model_name, generations)
        self._encoding = encoding
        self._id_prefix = id_prefix
        self._kind = kind
        self._key = key

    def whole(self) -> Json:
        data = (
            {"object": self._kind, "index": index, self._key: self._encoding.written(each.vector)}
            for index, each in enumerate(self.generations)
        )
        return self._framed(self._id_prefix, data=data)
