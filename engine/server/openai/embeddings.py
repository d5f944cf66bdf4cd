"""The body and the response of /v1/embeddings."""

import base64
from collections.abc import Sequence
from typing import Literal

from tune.engine.errors import RequestError
from tune.engine.frontend.outputs.embedding import EmbeddingGeneration, PoolingParams
from tune.engine.frontend.params.validation import RequestModel
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.protocol import Json
from tune.engine.server.limits.cost import MAX_CHOICES_PER_REQUEST
from tune.engine.server.openai.bodies import MAX_INLINE_CHOICES, split_off, take_texts


class _EmbeddingOptions(RequestModel):
    """The fields of an embedding request that concern the server rather than the engine."""

    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"

    @classmethod
    def _known_fields(cls) -> list[str]:
        return [*cls.model_fields, *PoolingParams.model_fields, "input"]


class EmbeddingBody:
    """The validated body of /v1/embeddings."""

    prompt_field = "input"

    def __init__(self, fields: Json) -> None:
        self.prompts = take_texts(fields, "input")
        self.num_choices = len(self.prompts)
        if self.num_choices > MAX_CHOICES_PER_REQUEST:
            raise RequestError("input", f"has more than {MAX_CHOICES_PER_REQUEST} texts")
        self.params = PoolingParams(**split_off(fields, PoolingParams))
        self.options = _EmbeddingOptions(**fields)
        self.is_slow_to_prepare = len(self.prompts) > MAX_INLINE_CHOICES

    def require_own_token_ids(self, tokenizer: Tokenizer) -> None:
        """Refuses token ids that lack this model's special tokens at their ends.

        Some clients send the ids of OpenAI's tokenizer unasked. Those that happen to be in range would be embedded as
        noise.
        """
        if not self.params.add_special_tokens or not tokenizer.is_loaded:
            return
        before, after = tokenizer.framing
        for ids in (each for each in self.prompts if isinstance(each, list) and each):
            if not (before or after) or ids[: len(before)] != before or ids[len(ids) - len(after) :] != after:
                ends = [f"{verb} with {own}" for verb, own in (("begin", before), ("end", after)) if own]
                framed = f"{' and '.join(ends)}, or come " if ends else "come "
                raise RequestError(
                    "input",
                    f"these token ids may be another tokenizer's. This model's own must {framed}with "
                    "add_special_tokens: false. To make LangChain send text, give OpenAIEmbeddings "
                    "check_embedding_ctx_length=False",
                )


class EmbeddingResponseBuilder:
    """Builds the response of /v1/embeddings."""

    def __init__(self, body: EmbeddingBody, model_name: str, generations: Sequence[EmbeddingGeneration]) -> None:
        self.generations = generations
        self._model_name = model_name
        self._is_base64 = body.options.encoding_format == "base64"

    def whole(self) -> Json:
        tokens = sum(len(each.prompt_token_ids) for each in self.generations)
        vectors = (each.vector for each in self.generations)
        written = (base64.b64encode(each.tobytes()).decode() if self._is_base64 else each.tolist() for each in vectors)
        return {
            "id": f"embd-{self.generations[0].id}",
            "object": "list",
            "model": self._model_name,
            "data": ({"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(written)),
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }
