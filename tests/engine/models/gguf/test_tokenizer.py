"""A GGUF's tokenizer, template and end tokens, against the original's."""

import json
import os
import re
from pathlib import Path

import pytest
from tokenizers import Tokenizer as Definition

from support import gguf_files
from support.gguf_files import TEXTS, changed
from support.models import SMOLLM2
from tune.engine import SamplingParams
from tune.engine.config.model import ModelConfig
from tune.engine.errors import ConfigError
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.models.loading import checkpoints, hub

MARKED = ["<s> the fox</s>says", "the<|end|>\n other<end_of_turn>\n<b>fox", "[CLS] the [MASK]"]
CHAT = [{"role": "user", "content": "hello"}]


def tokenizer_of(path):
    return Tokenizer(ModelConfig(name=str(path)), Path(path))


def prompt_of(tokenizer):
    return tokenizer.apply_template(tokenizer.chat_template(has_tools=False), CHAT, {"add_generation_prompt": True}, {})


def definition_of(path):
    return Definition.from_buffer(hub.tokenizer_definition(ModelConfig(name=str(path))))


@pytest.mark.parametrize("name", ["llama", "qwen2", "mistral", "gemma3", "phi3", "bert"])
def test_ids_and_text_are_the_originals(samples, name):
    ours, theirs = tokenizer_of(samples / f"{name}.gguf"), tokenizer_of(samples / name)
    definition = definition_of(samples / f"{name}.gguf")
    for text in TEXTS + MARKED:
        expected = theirs.encode(text, "prompt", add_special_tokens=True)
        assert ours.encode(text, "prompt", add_special_tokens=True) == definition.encode(text).ids == expected, text
        assert ours.decode(expected) == theirs.decode(expected)
    assert ours.special_ids == theirs.special_ids
    if name != "bert":
        assert prompt_of(ours) == prompt_of(theirs)


@pytest.mark.slow
@pytest.mark.parametrize(("model", "pre"), [(SMOLLM2, "smollm"), ("openai-community/gpt2", "gpt-2")])
def test_a_real_vocabulary_gives_the_originals_ids(repository, model, pre):
    theirs = definition_of(model)
    definition = json.loads(theirs.to_str())
    added = theirs.get_added_tokens_decoder()
    ids = range(theirs.get_vocab_size())
    values = {
        "model": "gpt2",
        "pre": pre,
        "tokens": [theirs.id_to_token(index) for index in ids],
        "token_type": [3 if index in added else 1 for index in ids],
        "merges": [" ".join(pair) for pair in definition["model"]["merges"]],
    }
    metadata = {"general.architecture": "llama"} | {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    ours = definition_of(gguf_files.write("vocabulary.gguf", metadata))
    for text in [*TEXTS, "a<|endoftext|> b", (repository / "cli.py").read_text()]:
        assert ours.encode(text).ids == theirs.encode(text).ids


@pytest.mark.slow
@pytest.mark.skipif("LLAMA_CPP_SOURCE" not in os.environ, reason="LLAMA_CPP_SOURCE names no checkout of llama.cpp")
@pytest.mark.parametrize(
    "name", ["llama-bpe", "llama-spm", "qwen2", "phi-3", "gpt-2", "bert-bge", "deepseek-coder", "starcoder", "refact"]
)
def test_llama_cpps_own_vocabularies_give_the_ids_that_it_records(name):
    path = Path(os.environ["LLAMA_CPP_SOURCE"], "models", f"ggml-vocab-{name}.gguf")
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    tokenizer = definition_of(path)
    # Before a leading space, SentencePiece writes a second one, and transformers does not.
    prefix = " " if name in ("llama-spm", "phi-3") else ""
    for text, line in zip(texts, Path(f"{path}.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text and prefix + text, add_special_tokens=False).ids == [*map(int, line.split())], text


@pytest.mark.parametrize("spelling", ["  ", "\u2581\u2581"])
def test_gemmas_runs_of_spaces_are_tokens_however_the_file_spells_them(samples, spelling):
    tokens = gguf_files.read(samples / "gemma3.gguf")[0]["tokenizer.ggml.tokens"]
    tokens[4] = spelling  # in place of <b>
    tokenizer = tokenizer_of(changed(samples / "gemma3.gguf", "a.gguf", {"tokenizer.ggml.tokens": tokens}))
    token_ids = tokenizer.encode("the  fox", "prompt", add_special_tokens=False)
    assert 4 in token_ids and tokenizer.decode(token_ids) == "the  fox"


def test_end_tokens_are_those_stated_and_those_known_by_their_spelling(samples):
    assert tokenizer_of(samples / "llama.gguf").eos_ids == {1}
    assert tokenizer_of(samples / "gemma3.gguf").eos_ids == {2, 3}  # </s> and <end_of_turn>
    stated = {"tokenizer.ggml.eot_token_id": 290, "tokenizer.ggml.eom_token_id": 291}
    assert tokenizer_of(changed(samples / "llama.gguf", "a.gguf", stated)).eos_ids == {1, 290, 291}


def test_sampling_defaults_and_named_templates_come_from_the_file(samples):
    path = changed(samples / "llama.gguf", "a.gguf", {"tokenizer.chat_template.tool_use": "with tools"})
    tokenizer = tokenizer_of(path)
    assert (tokenizer.generation_config["temperature"], tokenizer.generation_config["top_k"]) == (0.7, 20)
    assert tokenizer.chat_template(has_tools=True) == "with tools" != tokenizer.chat_template(has_tools=False)


@pytest.mark.parametrize("name", ["mixed", "gemma2"])
@pytest.mark.filterwarnings("ignore:The GGUF's")
def test_a_chat_follows_a_grammar_and_ends(make_llm, samples, name):
    params = SamplingParams(seed=0, max_tokens=60, structured_outputs={"regex": "the (fox|é🦙) [0-9]{3}"})
    (answer,) = make_llm(samples / f"{name}.gguf").chat(CHAT, params, use_tqdm=False)[0].outputs
    assert re.fullmatch("the (fox|é🦙) [0-9]{3}", answer.text) and answer.finish_reason == "stop"


def test_a_file_without_a_tokenizer_has_none(samples):
    path = changed(samples / "llama.gguf", "a.gguf", {"tokenizer.ggml.model": "none"})
    assert not tokenizer_of(path).is_loaded and checkpoints.tokenizer_definition(path, False) is None


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "brand-new", "the pre-tokenizer 'brand-new'; supported: bloom"),
        ("pre", None, "does not say how its tokenizer splits text"),
        ("model", "t5", "a tokenizer of the kind 't5'"),
        ("merges", ["no such"], "its merge 'no such' is not made of its tokens"),
        ("tokens", ["a"] * 300, "the token 'a' twice"),
        ("token_type", [1, 1], "token_type has 2 elements, and should have 300"),
        ("eos_token_id", 300, "eos_token_id must be a whole number from 0 to 299"),
    ],
)
def test_a_tokenizer_that_cannot_be_rebuilt_is_refused(samples, key, value, message):
    with pytest.raises(ConfigError, match=message):
        tokenizer_of(changed(samples / "llama.gguf", "a.gguf", {f"tokenizer.ggml.{key}": value}))
