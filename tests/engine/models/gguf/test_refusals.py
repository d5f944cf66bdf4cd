"""Files that are damaged, inconsistent or no model. Each is refused by name, from its header alone."""

import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from support.gguf_files import SPLIT, changed
from tune.engine.config.model import ModelConfig
from tune.engine.errors import ConfigError
from tune.engine.models.loading import hub


def refusal(path):
    with pytest.raises(ConfigError) as caught:
        hub.locate(ModelConfig(name=str(path)))
    assert Path(path).name in str(caught.value)
    return str(caught.value)


def start(tensors, keys, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def tensor(name, width, kind, offset):
    return struct.pack("<Q1sIQIQ", 1, name, 1, width, kind, offset)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not a GGUF file"),
        (b"<html>", "begins with b'<htm'"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (start(0, 0, version=1), "has version 1"),
        (start(0, 0, version=3 << 24), "is big-endian"),
        (start(1 << 60, 0), "tensors, which is more than any model has"),
        (start(0, 1) + struct.pack("<Q", 1 << 40), "its header would end at"),
        (start(0, 1) + struct.pack("<Q1sIIQ", 1, b"k", 9, 0, 1 << 40), "elements in 'k'"),
        (start(0, 1) + struct.pack("<Q1sIIQ", 1, b"k", 9, 9, 1), "'k' has a value of type 9"),
        (start(0, 2) + struct.pack("<Q1sIB", 1, b"k", 0, 0) * 2, "the key 'k' twice"),
        (start(1, 0) + tensor(b"a", 32, 999, 0), "unknown type 999"),
        (start(1, 0) + tensor(b"a", 100, 12, 0), "not made of Q4_K's blocks"),
        (start(2, 0) + tensor(b"a", 16, 0, 0) + tensor(b"b", 8, 0, 32) + bytes(99), "'a' and 'b' overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused(content, message):
    Path("bad.gguf").write_bytes(content)
    assert message in refusal("bad.gguf")


def test_a_truncated_file_is_refused(samples):
    Path("half.gguf").write_bytes((samples / "mixed.gguf").read_bytes()[:100_000])
    assert "truncated or damaged: it has 100,000 bytes, and the tensor 'blk.0." in refusal("half.gguf")


Q8_K = (np.zeros((64, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K)


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({"general.architecture": "mamba"}, {}, "the architecture 'mamba'; supported: bert"),
        ({"general.architecture": "clip"}, {}, "is a projector"),
        ({"general.type": "adapter"}, {}, "is a LoRA adapter"),
        ({"llama.block_count": 1 << 30}, {}, "claims 1073741824 layers"),
        ({"llama.block_count": 1}, {}, "does not use: 'blk.1.attn_k.weight'"),
        ({"llama.embedding_length": None}, {}, "llama.embedding_length must be a whole number"),
        ({"llama.feed_forward_length": 128}, {}, "ffn_gate.weight has the shape (64, 256), but its settings imply"),
        ({"llama.rope.dimension_count": 8}, {}, "rope.dimension_count=8, which is not supported"),
        ({"llama.attention.scale": 0.5}, {}, "attention.scale=0.5, which is not supported"),
        ({"llama.pooling_type": 4}, {}, "ranks or classifies"),
        ({"tokenizer.ggml.pre": "brand-new"}, {}, "the pre-tokenizer 'brand-new'"),
        ({"tokenizer.ggml.tokens": ["a"]}, {}, "has 1 elements, and should have 300"),
        ({}, {"blk.1.ffn_norm.weight": None}, "lacks the tensor blk.1.ffn_norm.weight"),
        ({}, {"blk.0.attn_q.weight": Q8_K}, "is Q8_K, which cannot be loaded"),
    ],
)
def test_a_file_that_cannot_be_run_rightly_is_refused(samples, metadata, tensors, message):
    assert message in refusal(changed(samples / "mixed.gguf", "bad.gguf", metadata, tensors))


def test_the_parts_of_a_split_set_must_be_all_there_and_in_their_places(samples):
    first, second, third = (Path(shutil.copy(samples / SPLIT.format(part), ".")).name for part in (1, 2, 3))
    assert "is part 1 of 3, but its name makes it part 1 of 1" in refusal(shutil.copy(first, "renamed.gguf"))
    os.symlink(second, "link.gguf")
    assert hub.locate(ModelConfig(name="link.gguf")) == Path(first).resolve()
    os.replace(second, third)
    with pytest.raises(ConfigError, match=f"no file .*{second}, which is one of a split GGUF's 3 parts"):
        hub.locate(ModelConfig(name=first))
    shutil.copy(third, second)
    assert "is part 2 of 3, but its name makes it part 3 of 3" in refusal(third)


def test_a_folder_of_ggufs_and_a_missing_file_say_what_to_name(samples):
    os.mkdir("downloads")
    for name in ("mmproj-F16.gguf", "model-Q4_K_M.gguf"):
        shutil.copy(samples / "mixed.gguf", f"downloads/{name}")
    assert "GGUF files (model-Q4_K_M.gguf). Name one, such as downloads/model-Q4_K_M.gguf" in refusal("downloads")
    assert "there is no file downloads/absent.gguf" in refusal("downloads/absent.gguf")


@pytest.mark.parametrize("seeds", [(0, 500), pytest.param((500, 3500), marks=pytest.mark.slow)])
def test_damaged_headers_give_only_clear_refusals(repository, seeds):
    command = [sys.executable, "-m", "support.gguf_fuzz", *map(str, seeds)]
    result = subprocess.run(command, cwd=repository / "tests", capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    opened, _, refused, _ = result.stdout.split()
    assert int(refused) > int(opened) > 0
