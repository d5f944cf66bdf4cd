"""The routes that take a body, from which both the app and its OpenAPI document are made."""

from typing import NamedTuple

from tune.engine.errors import RequestError
from tune.engine.protocol import EngineInfo, Json
from tune.engine.server.anthropic.bodies import CountTokensBody, MessagesBody
from tune.engine.server.dialect.interface import Body, ConversionBody
from tune.engine.server.openai.bodies import ChatBody, CompletionBody
from tune.engine.server.openai.tokens import DetokenizeBody, TokenizeBody
from tune.engine.server.pooling.classify import ClassifyBody
from tune.engine.server.pooling.embeddings import EmbeddingBody
from tune.engine.server.pooling.raw import PoolingBody
from tune.engine.server.pooling.rerank import RerankBody
from tune.engine.server.pooling.score import ScoreBody
from tune.engine.server.responses.body import ResponsesBody


class Endpoint(NamedTuple):
    """A POST route, under one path or several."""

    paths: tuple[str, ...]
    body: type[Body] | type[ConversionBody]
    summary: str


ENDPOINTS = (
    Endpoint(("/v1/completions",), CompletionBody, "Continues a prompt."),
    Endpoint(("/v1/chat/completions",), ChatBody, "Answers a chat, as OpenAI's chat completions do."),
    Endpoint(("/v1/responses",), ResponsesBody, "Answers a chat, as OpenAI's Responses API does."),
    Endpoint(("/v1/messages",), MessagesBody, "Answers a chat, as Anthropic's Messages API does."),
    Endpoint(("/v1/messages/count_tokens",), CountTokensBody, "Counts the prompt tokens of a request for a message."),
    Endpoint(("/v1/embeddings",), EmbeddingBody, "Embeds texts."),
    Endpoint(("/v1/rerank", "/v2/rerank", "/rerank"), RerankBody, "Orders documents by their relevance to a query."),
    Endpoint(("/v1/score", "/score"), ScoreBody, "Scores pairs of texts."),
    Endpoint(("/classify",), ClassifyBody, "Classifies texts."),
    Endpoint(("/pooling",), PoolingBody, "Returns the pooled states of texts, or those of each token."),
    Endpoint(("/tokenize",), TokenizeBody, "Turns a text or a chat into tokens."),
    Endpoint(("/detokenize",), DetokenizeBody, "Turns tokens into text."),
)


def body_of_invocation(fields: Json, info: EngineInfo) -> type[Body]:
    """Picks the route that a request to /invocations means, by its fields and the model."""
    if "query" in fields:
        return RerankBody
    if fields.keys() & {"text_1", "data_1", "queries"}:
        return ScoreBody
    if info.generates and "input" not in fields and fields.keys() & {"messages", "prompt"}:
        return ChatBody if "messages" in fields else CompletionBody
    if "task" in fields:
        return PoolingBody
    if fields.keys() & {"input", "messages"}:
        return ClassifyBody if info.labels else EmbeddingBody
    raise RequestError("body", "expected that of a chat, a completion, an embedding, a classification or a reranking")
