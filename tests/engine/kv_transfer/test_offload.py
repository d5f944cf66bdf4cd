"""KV offloading, with real engines."""

import gc
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.commands import eventually
from support.drafts import settings
from support.mixed import results
from support.models import random_prompt
from support.stores import real_redis
from tune.engine import SamplingParams

pytestmark = pytest.mark.filterwarnings("ignore:.* workers with")
FOLDER = {"offload": "shared_storage", "kv_store": {"path": "kv"}}
PROMPT = random_prompt(100, 5)


@pytest.fixture(autouse=True)
def _engines_end_with_their_test():
    yield
    gc.collect()


def ask(llm, **fields):
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=1, ignore_eos=True, **fields)
    (output,) = llm.generate(PROMPT, params, use_tqdm=False)
    return output.num_cached_tokens, output.outputs


def stored():
    return sorted(Path("kv/kv-v1/entries").glob("*/*"))


@pytest.mark.parametrize("connector", ["folder", "redis"])
def test_a_new_engine_finds_what_an_old_one_computed_and_no_token_changes(make_llm, connector):
    def check(knobs):
        expected = results(make_llm())
        crowded = {"max_num_batched_tokens": 23, "max_model_len": 144}
        first, second = (make_llm(**knobs, **crowded, cache_memory="160KiB") for _ in range(2))
        assert results(first) == expected and results(second) == expected
        assert first.core.load.preemptions and second.core.load.computed_tokens < first.core.load.computed_tokens
        assert second.core.load.loaded_tokens and not second.core.load.saved_tokens

    if connector == "folder":
        return check(FOLDER)
    with real_redis() as url:
        return check({"offload": "store", "kv_store": {"url": url}})


@pytest.mark.parametrize("tier", ["store", "shared_storage"])
def test_a_prompts_end_is_evicted_before_its_beginning(make_llm, tier):
    llm = make_llm(offload=tier, kv_store={"max_size": "80KiB"} | ({"path": "kv"} if tier != "store" else {}))
    ask(llm)
    ask(llm, cache_salt="other")
    llm.reset_prefix_cache()
    assert 32 <= ask(llm)[0] < 96


def test_without_a_url_an_engine_gets_a_store_of_its_own(make_llm):
    llm = make_llm(offload="store")
    _, expected = ask(llm)
    llm.reset_prefix_cache()
    assert ask(llm) == (96, expected)


@pytest.mark.parametrize(
    "knobs",
    [
        {"dtype": "bfloat16", "block_size": 32},
        {"backend": "reference"},
        pytest.param(
            {"backend": "triton", "enforce_eager": True, "max_num_batched_tokens": 64}, marks=pytest.mark.slow
        ),
        pytest.param({"tensor_parallel_size": 2, "pipeline_parallel_size": 2}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_each_backend_and_layout_reads_its_blocks_back(make_llm, knobs):
    llm = make_llm(**FOLDER, **knobs)
    ask(llm)
    from_memory = ask(llm)
    llm.reset_prefix_cache()
    assert ask(llm) == from_memory and llm.core.load.loaded_tokens == 96


def test_eagle_gets_its_own_cache_back_too(make_llm, drafts):
    knobs = FOLDER | settings(drafts, "eagle3") | {"model": drafts / "target"}
    first, second = make_llm(**knobs), make_llm(**knobs)
    assert ask(second)[1] == ask(first)[1] and ask(make_llm(**knobs))[0] == 80
    ours, theirs = (llm.core._speculation.proposer._drafter.kv_cache.tensors[0][:5] for llm in (first, second))
    assert ours.any() and torch.equal(ours, theirs)


def test_a_config_with_overrides_has_entries_of_its_own(make_llm):
    changed = {"overrides": {"rms_norm_eps": 0.1}}
    assert [ask(make_llm(**FOLDER, **knobs))[0] for knobs in ({}, changed, changed)] == [0, 0, 96]


def test_weights_numerics_and_salts_stay_apart(make_llm, tiny):
    ask(make_llm(**FOLDER))
    shutil.copytree(tiny, "copy")
    assert ask(make_llm("copy", **FOLDER, threads=1, max_num_seqs=3))[0] == 96
    tensors = load_file("copy/model.safetensors")
    tensors["model.embed_tokens.weight"][PROMPT[0], 3] += torch.tensor(0.01)
    save_file(tensors, "copy/model.safetensors")
    others = [{"model": "copy"}, {"dtype": "float16"}, {"quantization": "int8"}, {"isa": "portable"}]
    assert [ask(make_llm(**FOLDER, **each))[0] for each in [*others, {"backend": "reference"}]] == [0] * 5
    assert [ask(make_llm(**FOLDER), cache_salt="a")[0] for _ in range(2)] == [0, 96]


@pytest.mark.parametrize("damage", ["removed", "truncated", "flipped", "swapped"])
def test_a_damaged_entry_is_recomputed_and_written_again(make_llm, caplog, damage):
    llm = make_llm(**FOLDER)
    _, expected = ask(llm)
    victim, other = stored()[:2]
    content = victim.read_bytes()
    damaged = {
        "truncated": content[:-9],
        "flipped": content[:-1] + bytes([content[-1] ^ 1]),
        "swapped": other.read_bytes(),
    }
    if damage == "removed":
        victim.unlink()
    else:
        victim.write_bytes(damaged[damage])
    llm.reset_prefix_cache()
    cached, outputs = ask(llm)
    assert cached < 96 and outputs == expected and victim.read_bytes() == content
    assert llm.core.load.corrupt == len(caplog.records) == (damage != "removed")


def test_a_read_that_hangs_is_given_up_and_its_late_bytes_reach_no_block(make_llm):
    llm = make_llm(offload="shared_storage", kv_store={"path": "kv", "timeout": "500ms"})
    _, expected = ask(llm)
    victim = stored()[0]
    content = victim.read_bytes()
    victim.unlink()
    os.mkfifo(victim)
    llm.reset_prefix_cache()
    assert ask(llm) == (0, expected) and llm.core.load.late
    llm.reset_prefix_cache()
    other = [llm.generate(PROMPT[::-1], SamplingParams(temperature=0, logprobs=1), use_tqdm=False)[0].outputs]
    victim.write_bytes(content)
    victim.unlink()
    victim.write_bytes(content)
    eventually(lambda: llm.reset_prefix_cache() or ask(llm) == (96, expected))
    assert other == [llm.generate(PROMPT[::-1], SamplingParams(temperature=0, logprobs=1), use_tqdm=False)[0].outputs]


@pytest.mark.parametrize("store", [{"path": "file"}, {"url": "unix:///nowhere"}], ids=str)
def test_a_store_that_is_out_of_order_at_the_start_is_reported_and_passed_over(make_llm, caplog, store):
    Path("file").touch()
    with pytest.warns(UserWarning, match="The KV store cannot be used"):
        llm = make_llm(offload="shared_storage" if "path" in store else "store", kv_store=store)
    assert ask(llm) == ask(make_llm()) and llm.core.load.refused >= 2 and len(caplog.records) == 1
