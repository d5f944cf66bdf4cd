"""Only what is kept of a long text is tokenized, and it has the tokens that the whole text would give."""

import random

import pytest

from support.models import SMOLLM2
from tune.engine import RequestError, SamplingParams
from tune.engine.config.model import ModelConfig
from tune.engine.frontend.inputs.prompt_tokenizer import PromptTokenizer, Truncation
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.models.loading import hub
from tune.engine.protocol import EngineInfo


@pytest.fixture(scope="module", params=[SMOLLM2, "sentence-transformers/all-MiniLM-L6-v2", "sentencepiece"])
def tokenizer(request, sentencepiece_model):
    model = ModelConfig(name=str(sentencepiece_model) if request.param == "sentencepiece" else request.param)
    return Tokenizer(model, hub.locate(model, weights=False))


def tokenize(tokenizer, text, context=1 << 20, **options):
    info = EngineInfo(
        backend="none",
        dtype="none",
        vocab_size=50_000,
        max_model_len=context,
        num_blocks=1,
        block_size=16,
        cache_bytes=0,
    )
    prompt_tokenizer = PromptTokenizer(info, tokenizer)
    return prompt_tokenizer.tokenize(text, SamplingParams(add_special_tokens=False), "prompt", **options).token_ids


@pytest.fixture
def tokenized_lengths(tokenizer, monkeypatch):
    lengths = []

    def noted(method):
        return lambda text, *rest, **options: (lengths.append(len(text)), method(text, *rest, **options))[1]

    for name in ("encode", "count"):
        monkeypatch.setattr(tokenizer, name, noted(getattr(tokenizer, name)))
    return lengths


@pytest.mark.parametrize("seed", range(5))
def test_the_kept_tokens_are_those_of_the_whole_text(tokenizer, repository, seed):
    rng = random.Random(seed)
    words = [*(repository / "README.md").read_text().split(" "), "1234567", "中文" * 50, "🦊", "-" * 300, " " * 200]
    text, count = " ".join(rng.choices(words, k=6000)), rng.choice([1, 16, 700, 3000])
    whole = tokenizer.encode(text, "prompt", add_special_tokens=False)
    start, end = (tokenize(tokenizer, text, truncation=Truncation(count, side)) for side in ("start", "end"))
    assert (start[:count], end[-count:]) == (whole[:count], whole[-count:])
    assert max(len(start), len(end)) < len(whole)


def test_little_of_a_huge_text_is_tokenized_to_keep_little(tokenizer, tokenized_lengths):
    assert len(tokenize(tokenizer, "1 " * (4 << 20), truncation=Truncation(16, "end"))) > 16
    assert sum(tokenized_lengths) < 5000


def test_a_text_beyond_a_long_context_is_refused_in_small_pieces(tokenizer, tokenized_lengths):
    with pytest.raises(RequestError, match="more than 131072 tokens, and the context has 131072"):
        tokenize(tokenizer, "1 " * (4 << 20), context=1 << 17)
    assert max(tokenized_lengths) < 1 << 16 and sum(tokenized_lengths) < 1 << 19
