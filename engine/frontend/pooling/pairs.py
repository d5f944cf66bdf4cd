"""Tokenizes queries and documents for a reranker, and cuts them as far as a request allows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tune.engine.errors import ContextExceeded, RequestError
from tune.engine.frontend.inputs.processor import InputProcessor
from tune.engine.frontend.inputs.prompt_tokenizer import MAX_CHARACTERS_PER_TOKEN, Truncation
from tune.engine.frontend.params.sampling_params import SamplingParams
from tune.engine.frontend.pooling.pair_formats import Pair, Text, pair_format
from tune.engine.frontend.pooling.params import ScoringParams
from tune.engine.protocol import Classifier

_BARE = SamplingParams(add_special_tokens=False)
_REMEDY = "set max_tokens_per_doc or max_tokens_per_query, or truncate_prompt_tokens: -1 to keep all that fits"


@dataclass(frozen=True, kw_only=True)
class TextPairs:
    """Documents, with one query for all of them or one for each."""

    queries: Sequence[str]
    documents: Sequence[str]
    query_field: str  # the names under which the caller gave them
    document_field: str

    @classmethod
    def of(cls, queries: object, documents: object, query_field: str, document_field: str) -> "TextPairs":
        """Checks what a caller has sent as each side: a text, or a list of texts."""
        queries = _texts(queries, query_field)
        documents = _texts(documents, document_field)
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                query_field, f"has {len(queries)} texts; expected 1, or as many as {document_field}, {len(documents)}"
            )
        return cls(queries=queries, documents=documents, query_field=query_field, document_field=document_field)


class PairTokenizer:
    """Turns one request's texts into what its reranker reads."""

    def __init__(
        self, processor: InputProcessor, classifier: Classifier, params: ScoringParams, texts: TextPairs
    ) -> None:
        self._processor = processor
        self._params = params
        self._texts = texts
        num_characters = sum(map(len, (*texts.queries, *texts.documents)))
        prompt = processor.info.pooling.prompt
        self._format = pair_format(processor.tokenizer, classifier, prompt, params, num_characters)
        self._truncation = processor.truncation(params.for_prompt(), 0, "start")

    def pairs(self) -> Iterator[Pair]:
        """Yields a pair for each document. A query is tokenized once, however many documents it has."""
        texts = self._texts
        context = self._processor.info.max_model_len
        for index, text in enumerate(texts.documents):
            if index < len(texts.queries):
                prompted = self._format.query_prefix + texts.queries[index]
                query = self._tokenized(prompted, texts.query_field, self._params.max_tokens_per_query)
            document = self._tokenized(text, texts.document_field, self._params.max_tokens_per_doc)
            length = len(query.token_ids) + len(document.token_ids) + self._format.num_own_tokens
            if self._truncation:
                length = min(length, self._truncation.num_tokens)
            # That length may be a few tokens off, but a pair that is far too long is not worth joining.
            pair = self._joined(query, document) if length <= 2 * context else None
            if pair is not None:
                length = len(pair.token_ids)
            if pair is None or length > context:
                is_query_longer = len(query.token_ids) > len(document.token_ids)
                raise ContextExceeded(
                    texts.query_field if is_query_longer else texts.document_field,
                    f"pair {index} has {length} tokens, more than the {context} that fit; {_REMEDY}",
                )
            token_ids = self._processor.prompt_tokenizer.checked_ids(texts.document_field, pair.token_ids)
            yield pair._replace(token_ids=token_ids)

    def _tokenized(self, text: str, field: str, limit: int) -> Text:
        """A limit of a text's own keeps its beginning."""
        prompt_tokenizer = self._processor.prompt_tokenizer
        text = text.lower() if self._processor.info.pooling.lowers_case else text
        truncation = Truncation(limit, "start") if limit else self._truncation
        context = self._processor.info.max_model_len
        if not truncation and len(text) > context * MAX_CHARACTERS_PER_TOKEN:
            raise ContextExceeded(field, f"a text of {len(text)} characters cannot fit {context} tokens; {_REMEDY}")
        tokenized = prompt_tokenizer.tokenize(text, _BARE, field, truncation=truncation)
        whole = Text(list(tokenized.token_ids), text)
        return _cut(whole, limit, keeps_start=True) if limit else whole

    def _joined(self, query: Text, document: Text) -> Pair:
        """Joins two texts within the request's truncation, which never cuts what the format adds."""
        if not self._truncation:
            return self._format.join(query, document)
        limit = self._truncation.num_tokens
        keeps_start = self._truncation.side == "start"
        room = limit - self._format.num_own_tokens
        while room > 0:
            of_query, of_document = _shares(len(query.token_ids), len(document.token_ids), room)
            pair = self._format.join(_cut(query, of_query, keeps_start), _cut(document, of_document, keeps_start))
            if len(pair.token_ids) <= limit:
                return pair
            room = of_query + of_document - (len(pair.token_ids) - limit)
        raise RequestError(
            "truncate_prompt_tokens",
            f"{limit} tokens leave no room for the texts beside the {self._format.num_own_tokens} that frame a pair",
        )


def _texts(given: object, field: str) -> Sequence[str]:
    texts = [given] if isinstance(given, str) else given
    if not isinstance(texts, list | tuple) or not all(isinstance(each, str) for each in texts):
        raise RequestError(field, "expected a string or a list of strings")
    if not texts:
        raise RequestError(field, "is empty")
    return texts


def _shares(query_len: int, document_len: int, room: int) -> tuple[int, int]:
    """Returns how many tokens each text keeps. The longer loses some first, as by transformers' longest_first."""
    if query_len > document_len:
        of_document = min(document_len, room // 2)
        return min(query_len, room - of_document), of_document
    of_query = min(query_len, room // 2)
    return of_query, min(document_len, room - of_query)


def _cut(text: Text, length: int, keeps_start: bool) -> Text:
    token_ids = text.token_ids
    if len(token_ids) <= length:
        return text
    return Text(token_ids[:length] if keeps_start else token_ids[len(token_ids) - length :], None)
