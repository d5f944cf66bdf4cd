import sys

import psutil
import pytest

from support.models import random_prompt, save_llama
from tune.engine import ConfigError, EngineError, RequestError, SamplingParams
from tune.kernels import host
from tune.kernels.cpu import selfcheck

BLOCK_BYTES = 16 * 2 * 2 * 32 * 4  # tokens, layers, keys and values, KV width, float32


@pytest.mark.parametrize(("memory", "size"), [("auto", 250), ("10%", 100), ("2 MiB", 2), (3 << 20, 3)])
def test_the_cache_is_sized_from_the_available_memory(make_llm, monkeypatch, memory, size):
    monkeypatch.setattr(host, "available_memory_bytes", lambda: 1000 << 20)
    info = make_llm(cache_memory=memory).info
    assert (info.cache_bytes, info.num_blocks) == (size << 20, (size << 20) // BLOCK_BYTES)


def test_untouched_blocks_are_not_resident(make_llm):
    make_llm()
    before = psutil.Process().memory_info().rss
    make_llm(cache_memory="1GiB").generate(random_prompt(500), use_tqdm=False)
    assert psutil.Process().memory_info().rss - before < 100 << 20


def test_a_cache_smaller_than_the_context_is_announced_and_bounds_requests(make_llm):
    with pytest.warns(UserWarning, match="holds 64 tokens"):
        llm = make_llm(cache_memory=4 * BLOCK_BYTES)
    with pytest.raises(RequestError, match="is 70, more than the KV cache of 64"):
        llm.generate(random_prompt(60), SamplingParams(max_tokens=10))
    (output,) = llm.generate(random_prompt(60), SamplingParams(max_tokens=None, ignore_eos=True), use_tqdm=False)
    assert len(output.outputs[0].token_ids) == 4


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"cache_memory": "900TiB"}, "leave only"),
        ({"cache_memory": BLOCK_BYTES // 2}, f"one block takes {BLOCK_BYTES}"),
        ({"cache_memory": BLOCK_BYTES, "max_model_len": 100}, "holds 16 tokens, fewer than the context of 100"),
        ({"max_model_len": 2000}, "2000, but the model's is 1024"),
        ({"backend": "reference", "isa": "portable"}, "only to the native backend"),
        ({"max_seqs": 1}, "did you mean max_num_seqs"),
        ({"block_size": 24}, "block_size: .*multiple of 16"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(make_llm, knobs, message):
    with pytest.raises(ConfigError, match=message):
        make_llm(**knobs)


def test_a_head_size_without_a_native_kernel_points_to_the_reference_backend(make_llm, tmp_path):
    save_llama(tmp_path, head_dim=24)
    with pytest.raises(ConfigError, match=r"got 16 and 24.*backend=reference"):
        make_llm(tmp_path)


def test_without_the_native_kernels_auto_falls_back_loudly_and_native_is_refused(make_llm, monkeypatch):
    monkeypatch.setitem(sys.modules, "tune.kernels.cpu._native", None)
    with pytest.warns(UserWarning, match="slow reference backend.*compiler"):
        assert make_llm().info.backend.startswith("reference")
    with pytest.raises(ConfigError, match="not built"):
        make_llm(backend="native")


def test_a_failed_self_check_stops_the_start(make_llm, monkeypatch):
    monkeypatch.setattr(selfcheck, "disagreeing_ops", lambda *_, **__: ["linear"])
    with pytest.raises(EngineError, match=r"self-check \(linear\).*device.isa=portable"):
        make_llm(isa="emulated")
