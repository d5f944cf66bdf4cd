"""A model whose tokenizer is a file of tiktoken's ranks, as Kimi's is."""

import base64
import json

import pytest

from support.models import TEMPLATE, edit_json, save_llama
from tune.engine import LLM, ConfigError, SamplingParams

MERGED = [b"he", b"ll", b"hell", b"hello", b"oW", "好a".encode()[:4], b"12", b"123", b"1234"]
FIRST_RESERVED = 256 + len(MERGED)


@pytest.fixture
def folder(tmp_path):
    save_llama(tmp_path, vocab_size=FIRST_RESERVED + 256)
    for name in ("tokenizer.json", "chat_template.jinja"):
        (tmp_path / name).unlink()
    tokens = [bytes([byte]) for byte in range(256)] + MERGED
    (tmp_path / "tiktoken.model").write_bytes(
        b"".join(b"%b %d\n" % (base64.b64encode(t), i) for i, t in enumerate(tokens))
    )
    added = {
        FIRST_RESERVED: {"content": "<s>", "special": True},
        FIRST_RESERVED + 2: {"content": "</s>", "special": True},
    }
    settings = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "chat_template": TEMPLATE}
    settings |= {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}, "eos_token": "</s>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    return tmp_path


def test_it_chats_without_the_repositorys_code_and_splits_as_kimi_does(make_llm, folder):
    llm = make_llm(folder)
    hello, digits = 256 + MERGED.index(b"hello"), 256 + MERGED.index(b"123")
    (output,) = llm.generate("helloW好a1234</s>", SamplingParams(max_tokens=1), use_tqdm=False)
    assert output.prompt_token_ids == [hello, *"W好a".encode(), digits, ord("4"), FIRST_RESERVED + 2]
    (output,) = llm.chat([{"role": "user", "content": "hello"}], SamplingParams(max_tokens=1), use_tqdm=False)
    assert output.prompt_token_ids[0] == FIRST_RESERVED and hello in output.prompt_token_ids


def test_another_models_ranks_are_refused(folder):
    edit_json(folder / "tokenizer_config.json", tokenizer_class="OtherTokenizer")
    with pytest.raises(ConfigError, match="does not say how to split"):
        LLM(folder)
