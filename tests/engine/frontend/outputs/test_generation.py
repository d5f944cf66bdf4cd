"""From tokens to text: nothing may depend on where chunks end."""

import random
from pathlib import Path

import pytest
import tokenizers
from transformers import PreTrainedTokenizerFast

from support.models import EOS, VOCAB_SIZE
from tune.engine import SamplingParams
from tune.engine.config.model import ModelConfig
from tune.engine.frontend.outputs.generation import Generation, ProcessedInput
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.protocol import NewRequest, NewTokens


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(ModelConfig(name=tiny), Path(tiny))


def stream(tokenizer, tokens, per_chunk=1, prompt=(0,), reason="length", **params):
    """Returns the streamed pieces and the whole output."""
    if isinstance(tokens, str):
        tokens = tokenizer.encode(tokens, "prompt", add_special_tokens=False)
    request = NewRequest(request_id="a", prompt_token_ids=list(prompt), max_tokens=len(tokens))
    generation = Generation(ProcessedInput(request=request, params=SamplingParams(**params), text=None), tokenizer)
    generation.start()
    pieces = []
    for start in range(0, len(tokens), per_chunk):
        last = start + per_chunk >= len(tokens)
        generation.push(
            NewTokens(
                request_id="a-0",
                token_ids=tokens[start : start + per_chunk],
                finish_reason=reason if last else None,
                num_cached_tokens=0,
            )
        )
        pieces.append(generation.choices[0].take_delta().text)
        if generation.finished:
            break
    whole = generation.output("a").outputs[0]
    assert "".join(pieces) == whole.text
    return pieces, whole


@pytest.mark.parametrize("per_chunk", [1, 2, 100])
@pytest.mark.parametrize(
    ("text", "stop", "expected", "reason"),
    [
        ("the quick brown fox", "quick bro", "the ", "stop"),  # spans tokens
        ("the lazy dog", "he", "t", "stop"),  # starts inside a token
        ("the lazy dog", "dogs", "the lazy dog", "length"),  # held back, then delivered
        ("aaab", "aab", "a", "stop"),
        ("the lazy dog", ["the lazy d", "lazy"], "the ", "stop"),
        ("x🦊y🦊z", "y🦊", "x🦊", "stop"),
    ],
)
def test_stop_strings_are_cut_and_never_streamed(tokenizer, per_chunk, text, stop, expected, reason):
    _, whole = stream(tokenizer, text, per_chunk, stop=stop)
    assert (whole.text, whole.finish_reason) == (expected, reason)
    assert whole.token_ids == stream(tokenizer, text, 1, stop=stop)[1].token_ids


def test_a_stop_string_can_be_kept(tokenizer):
    assert stream(tokenizer, "the lazy dog", stop="az", include_stop_str_in_output=True)[1].text == "the laz"


def test_a_character_split_over_tokens_arrives_whole(tokenizer):
    assert stream(tokenizer, "🦊é")[0] == ["", "", "", "🦊", "", "é"]


def test_a_prompt_that_ends_inside_a_character_leaves_no_trace_unless_it_is_completed(tokenizer):
    fox = tokenizer.encode("🦊", "prompt", add_special_tokens=False)
    assert stream(tokenizer, fox[2:], prompt=fox[:2])[1].text == "🦊"
    assert stream(tokenizer, "ab", prompt=fox[:2])[1].text == "ab"


def test_special_tokens_are_skipped_unless_asked_for(tokenizer):
    assert stream(tokenizer, "a</s>b")[1].text == "ab"
    assert stream(tokenizer, "a</s>b", skip_special_tokens=False)[1].text == "a</s>b"


def test_a_stop_token_stays_in_the_output(tokenizer):
    tokens = tokenizer.encode("a!", "prompt", add_special_tokens=False)
    _, whole = stream(tokenizer, tokens, reason="stop", stop_token_ids=tokens[-1:])
    assert (whole.text, whole.token_ids, whole.stop_reason) == ("a!", tokens, tokens[-1])


@pytest.mark.parametrize("seed", range(30))
def test_any_tokens_give_the_text_of_decoding_them_at_once(tokenizer, seed):
    tokens = random.Random(seed).choices(range(EOS + 1, VOCAB_SIZE), k=60)
    assert stream(tokenizer, tokens)[1].text == tokenizer.decode(tokens)


def test_a_sentencepiece_answer_keeps_its_leading_space(tmp_path):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁hello": 0, "▁world": 1, "!": 2}, "!"))
    inner.decoder = tokenizers.decoders.Metaspace()
    PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    tokenizer = Tokenizer(ModelConfig(name="any"), tmp_path)
    assert tokenizer.decode([1]) == "world"
    assert stream(tokenizer, [1, 2, 1], prompt=[0])[0] == [" world", "!", " world"]
    assert tokenizer.token_bytes(1) == b" world"


@pytest.mark.parametrize("seed", range(40))
def test_stop_strings_match_as_a_search_after_each_character_would(tokenizer, seed):
    rng = random.Random(seed)
    stops = ["".join(rng.choices("ab", k=rng.randint(3, 8))) for _ in range(rng.randint(1, 4))]
    text = "".join(rng.choices("ab", k=40))
    ends = ((end, -len(stop)) for end in range(41) for stop in stops if text[:end].endswith(stop))
    expected = text[: sum(min(ends, default=(40, 0)))]
    assert stream(tokenizer, text, rng.choice([1, 3]), stop=stops)[1].text == expected


def test_replacement_characters_come_out_at_once_and_decode_nothing_again(tokenizer, monkeypatch):
    stream(tokenizer, "\ufffd")
    monkeypatch.setattr(tokenizer, "decode", None)
    assert stream(tokenizer, "\ufffd" * 3000, per_chunk=3)[0] == ["\ufffd"] * 3000


def test_a_sentencepiece_text_loses_only_its_first_space(sentencepiece_model):
    tokenizer = Tokenizer(ModelConfig(name="any"), sentencepiece_model)
    text = "the fox  says 🦊🦊 é"
    assert stream(tokenizer, text, prompt=tokenizer.framing[0])[1].text == text
