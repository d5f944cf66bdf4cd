"""Sliding windows on real models: blocks are freed, and no token changes."""

import pytest

from support.families import WINDOW, save_family, scored, worst_error
from support.marks import slow
from support.mixed import results
from support.models import random_prompt
from tune.engine import RequestError, SamplingParams

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


def with_blocks(make_llm, folder, blocks, **knobs):
    info = make_llm(folder, **knobs).info
    return make_llm(folder, cache_memory=blocks * info.cache_bytes // info.num_blocks, **knobs)


def test_ten_windows_are_generated_and_then_read_in_a_cache_of_two(make_llm, tmp_path):
    model = save_family(tmp_path, "mistral")
    llm = with_blocks(make_llm, tmp_path, 2 * WINDOW // 16)
    assert (llm.info.cache_tokens, llm.info.max_model_len) == (2 * WINDOW, 1024)
    (output,) = scored(llm, [[5, 6]], new_tokens=10 * WINDOW)
    assert len(tokens := output.outputs[0].token_ids) == 10 * WINDOW and worst_error(output, model) < 2e-3
    assert llm.generate([5, 6, *tokens[:-6]], GREEDY, use_tqdm=False)[0].outputs[0].token_ids == tokens[-6:]


def test_layers_of_both_kinds_share_a_pool_and_only_the_full_ones_limit_the_context(make_llm, tmp_path):
    model = save_family(tmp_path, "gemma3")  # one full layer and four sliding ones
    llm = with_blocks(make_llm, tmp_path, 20 + 4 * 4)
    assert (llm.info.groups.count, llm.info.max_model_len) == (5, 320)
    assert worst_error(scored(llm, [random_prompt(316)])[0], model) < 2e-3
    with pytest.raises(RequestError, match="KV cache of 320"):
        scored(llm, [random_prompt(317)])


def test_a_prefix_is_found_although_its_early_blocks_were_freed(make_llm, tmp_path):
    save_family(tmp_path, "gemma2")
    llm, plain, prompt = make_llm(tmp_path), make_llm(tmp_path, prefix_caching=False), random_prompt(200)
    for length, cached in ((200, 0), (200, 192), (100, 96)):
        got, expected = (each.generate(prompt[:length], GREEDY, use_tqdm=False)[0] for each in (llm, plain))
        assert (got.outputs, got.num_cached_tokens) == (expected.outputs, cached)


@pytest.mark.parametrize("method", [slow("none"), slow("ngram"), "draft", "offload"])
def test_a_cache_that_forces_preemption_changes_no_answer(make_llm, tmp_path, method):
    save_family(target := tmp_path / "target", "gemma2")
    save_family(tmp_path / "draft", "mistral")
    knobs = {"speculative_config": {"method": method, "model": str(tmp_path / "draft"), "adaptive": False}}
    if method == "offload":
        knobs = {"offload": "shared_storage", "kv_store": {"path": str(tmp_path / "kv")}}
    llm = with_blocks(
        make_llm, target, 9 if method == "offload" else 18, max_num_batched_tokens=23, async_scheduling=True, **knobs
    )
    assert results(llm) == results(make_llm(target)) and llm.core.scheduler.num_preemptions
