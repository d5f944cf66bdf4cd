"""Values with units, Python's keyword arguments, and how replicas divide into pools."""

import pytest

from tune.engine import ConfigError
from tune.engine.config.knobs import format_bytes, memory_bytes, parse_duration_s
from tune.engine.config.schema import EngineConfig


def config(**knobs):
    return EngineConfig.of("a/b", knobs)


def test_sizes_and_times_are_read_with_their_units():
    sizes = ["2GiB", "500 mb", "4096", "25%"]
    assert [memory_bytes(size, 800) for size in sizes] == [2 << 30, 500_000_000, 4096, 200]
    assert [format_bytes(size) for size in (512, 3 << 19, 1 << 30)] == ["0.5 KiB", "1.5 MiB", "1.0 GiB"]
    assert [parse_duration_s(time) for time in ("500ms", ".5s", "2m", "1h")] == [0.5, 0.5, 120, 3600]
    for size in ("0.9", "101%", "0GiB", "2 apples"):
        with pytest.raises(ValueError, match="such as 2GiB"):
            memory_bytes(size, 800)
    for time, message in (("5", "with its unit"), ("0s", "above zero"), ("1d", "with its unit")):
        with pytest.raises(ValueError, match=message):
            parse_duration_s(time)


def test_vllms_keywords_find_their_knobs_and_a_misspelt_one_gets_a_hint():
    found = config(tensor_parallel_size=2, enable_prefix_caching=False, enable_lora=True, quantization=None)
    assert (found.parallel.tensor, found.cache.prefix_caching, found.lora.slots) == (2, False, 4)
    assert config(max_loras=2, enable_lora=True).lora.slots == 2
    with pytest.raises(ConfigError, match="unknown setting max_seqs; did you mean max_num_seqs"):
        config(max_seqs=1)


def test_vllms_quantization_keywords_are_taken_or_refused_by_their_own_names():
    assert config(kv_cache_dtype="fp8_e4m3").cache.dtype == "fp8"
    with pytest.raises(ConfigError, match=r"^kv_cache_dtype: input should be"):
        config(kv_cache_dtype="fp8_e5m2")
    with pytest.raises(ConfigError, match="quantization: a quantized checkpoint needs no setting"):
        config(quantization="awq")


@pytest.mark.parametrize(
    ("given", "method"),
    [
        ({"model": "[ngram]", "prompt_lookup_min": 6}, "ngram"),
        ({"model": "a/EAGLE3-b"}, "eagle"),
        ({"model": "a/b-medusa"}, "medusa"),
        ({"model": "a/small", "draft_tensor_parallel_size": 1}, "draft"),
        ({"model": "a/eagle", "method": "draft_model"}, "draft"),
    ],
)
def test_a_speculative_method_is_read_as_vllm_reads_it(given, method):
    assert config(speculative_config=given).speculative.method == method


@pytest.mark.parametrize(
    ("data", "split", "expected"),
    [
        ({"max": 3}, {}, [("decode", 1, 3, [0, 1, 2])]),
        (3, {"prefill": 1}, [("decode", 2, 2, [0, 1, 2]), ("prefill", 1, 1, [2, 1, 0])]),
        (3, {"prefill": {"max": 4}, "decode": {"max": 4}}, [("decode", 1, 2, [0, 1, 2]), ("prefill", 1, 2, [2, 1, 0])]),
        (1, {"prefill": {"max": 2}, "prefill_tensor": 2}, [("decode", 1, 1, [0]), ("prefill", 1, 2, [1, 2])]),
    ],
)
def test_pools_share_slots_from_opposite_ends_unless_their_tensor_sizes_differ(data, split, expected):
    pools = config(data=data, disaggregation=split).pools
    assert [(pool.role, pool.min, pool.max, list(pool.slots)) for pool in pools] == expected
