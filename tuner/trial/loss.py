"""What a smaller number format costs: the rise in perplexity, and how often the likeliest token stays the same."""

import itertools
import math
import time
from collections.abc import Iterable, Sequence
from statistics import fmean, stdev
from typing import Self

import httpx
from msgspec import Struct

from tune.engine.errors import EngineError
from tune.tuner.bench.target import COMPLETIONS, Target
from tune.tuner.workload.sample import Sample

_PASSAGE_CHARACTERS = 1600
_PASSAGE_TOKENS = 512  # at most
_NUM_PASSAGES = 24  # about 8,000 tokens, which show a rise of 1% to within a fifth of it
_MIN_WORKLOAD_PASSAGES = 6  # a workload with less text than this is too small a sample
_SAMPLES_FOR_TEXT = 2000
_TIMEOUT_S = 600


class TokenScores(Struct, frozen=True):
    """What a model makes of some passages: for each token its logprob, and the likeliest token in its place."""

    num_passages: int
    logprobs: list[float]
    top_token_ids: list[int]


class Loss(Struct, frozen=True, kw_only=True):
    """How far a format's scores are from those of the recipe's own model. Its fields are keys of a search's JSON."""

    perplexity_rise: float  # as a share
    standard_error: float  # of that
    top_token_agreement: float
    tokens: int

    @classmethod
    def between(cls, own: TokenScores, other: TokenScores) -> Self:
        differences = [before - after for before, after in zip(own.logprobs, other.logprobs, strict=True)]
        return cls(
            perplexity_rise=math.expm1(min(fmean(differences), 50)),
            standard_error=stdev(differences) / math.sqrt(len(differences)),
            top_token_agreement=fmean(a == b for a, b in zip(own.top_token_ids, other.top_token_ids, strict=True)),
            tokens=len(differences),
        )


def workload_passages(samples: Iterable[Sample]) -> list[str] | None:
    """Returns passages of the workload's text, in which no text is repeated. None if it has too little."""
    texts: dict[str, None] = {}
    for sample in itertools.islice(samples, _SAMPLES_FOR_TEXT):
        for turn in sample.turns:
            contents = (
                [each.get("content") for each in turn.content] if isinstance(turn.content, list) else [turn.content]
            )
            texts |= dict.fromkeys(each[:_PASSAGE_CHARACTERS] for each in contents if isinstance(each, str))
        if sample.content is None or sum(map(len, texts)) > _NUM_PASSAGES * _PASSAGE_CHARACTERS:
            break
    passages = _split("\n\n".join(texts))[:_NUM_PASSAGES]
    return passages if len(passages) >= _MIN_WORKLOAD_PASSAGES else None


def built_in_passages() -> list[str]:
    """Returns passages from all over Python's reference manual, which every Python has: prose, with some code."""
    from pydoc_data.topics import topics

    passages = _split("\n".join(topics.values()))
    return passages[:: len(passages) // _NUM_PASSAGES][:_NUM_PASSAGES]


def _split(text: str) -> list[str]:
    return [text[end - _PASSAGE_CHARACTERS : end] for end in range(_PASSAGE_CHARACTERS, len(text), _PASSAGE_CHARACTERS)]


def score(target: Target, passages: Sequence[str], deadline: float) -> TokenScores:
    """Has tune's server score the passages: the first, and then as many as it has begun by the deadline."""
    logprobs: list[float] = []
    top_token_ids: list[int] = []
    body = {"model": target.model, "max_tokens": 1, "prompt_logprobs": 1, "return_token_ids": True}
    body["truncate_prompt_tokens"] = min(_PASSAGE_TOKENS, (target.context_len or _PASSAGE_TOKENS) - 1)
    num_passages = 0
    with httpx.Client(headers=target.headers, timeout=_TIMEOUT_S, trust_env=False) as http:
        while num_passages < len(passages) and (not num_passages or time.monotonic() < deadline):
            try:
                response = http.post(f"{target.root}{COMPLETIONS}", json=body | {"prompt": passages[num_passages]})
                (choice,) = response.raise_for_status().json()["choices"]
            except httpx.HTTPError as error:
                raise EngineError(f"the server did not score a text: {error}") from error
            for token_id, scores in list(zip(choice["prompt_token_ids"], choice["prompt_logprobs"], strict=True))[1:]:
                logprobs.append(scores[str(token_id)]["logprob"])
                top_token_ids.append(int(min(scores, key=lambda token: (scores[token]["rank"], int(token)))))
            num_passages += 1
    return TokenScores(num_passages, logprobs, top_token_ids)
