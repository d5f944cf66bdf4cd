"""The body and the response of /v1/embeddings."""

from tune.engine.errors import RequestError
from tune.engine.frontend.pooling.params import PoolingParams
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.protocol import Json
from tune.engine.server.dialect.interface import RequestContext, ResponseBuilder
from tune.engine.server.pooling.bodies import PromptFields, PromptsBody
from tune.engine.server.pooling.responses import VectorEncoding, VectorsResponseBuilder


class EmbeddingBody(PromptsBody):
    """The validated body of /v1/embeddings."""

    records = (PromptFields, PoolingParams, VectorEncoding)

    def __init__(self, fields: Json) -> None:
        super().__init__(fields)
        self._encoding = VectorEncoding(**fields)

    def prepare(self, context: RequestContext) -> ResponseBuilder:
        self._require_own_token_ids(context.frontend.tokenizer)
        generations = self._generations(context, "embed")
        return VectorsResponseBuilder(
            context.model_name, generations, self._encoding, id_prefix="embd", kind="embedding", key="embedding"
        )

    def _require_own_token_ids(self, tokenizer: Tokenizer) -> None:
        """Refuses token ids that lack this model's special tokens at their ends.

        Some clients send the ids of OpenAI's tokenizer unasked. Those that happen to be in range would be embedded as
        noise.
        """
        if self._params.add_special_tokens is False or not tokenizer.is_loaded:
            return
        before, after = tokenizer.framing
        for ids in (each for each in self._prompts if isinstance(each, list) and each):
            if not (before or after) or ids[: len(before)] != before or ids[len(ids) - len(after) :] != after:
                ends = [f"{verb} with {own}" for verb, own in (("begin", before), ("end", after)) if own]
                framed = f"{' and '.join(ends)}, or come " if ends else "come "
                raise RequestError(
                    "input",
                    f"these token ids may be another tokenizer's. This model's own must {framed}with "
                    "add_special_tokens: false. To make LangChain send text, give OpenAIEmbeddings "
                    "check_embedding_ctx_length=False",
                )
