"""The second tier and disaggregation with each kind of cache, on tiny checkpoints."""

import asyncio
import functools
import gc
from pathlib import Path

import pytest

from support import mtp
from support.families import save_family
from support.marks import slow, slow_except
from support.models import random_prompt
from support.stores import real_redis
from tune.engine import AsyncLLM, ConfigError, SamplingParams
from tune.engine.config.schema import EngineConfig
from tune.engine.models.footprint import Footprint
from tune.engine.models.loading import hub
from tune.engine.worker import connector

pytestmark = pytest.mark.filterwarnings("ignore:.* workers with")
FOLDER = {"offload": "shared_storage", "kv_store": {"path": "kv"}}
PARAMS = SamplingParams(seed=3, max_tokens=8, logprobs=1, ignore_eos=True)
PROMPT = random_prompt(100, 5)
RECURRENT = ["qwen3_5", "mamba2", "nemotron_h", "lfm2"]
PAGED = ["deepseek_v3", "gemma4, small", "gemma4, experts"]


@pytest.fixture(autouse=True)
def _engines_end_with_their_test():
    yield
    gc.collect()


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp("family")
        save_family(folder, family)
        return folder

    return save


def ask(llm, prompt=PROMPT):
    (output,) = llm.generate(prompt, PARAMS, use_tqdm=False)
    return output.num_cached_tokens, output.outputs


def next_turn(outputs):
    return PROMPT + list(outputs[0].token_ids) + random_prompt(9, 6)


def check_the_next_turn(llm, family):
    """The store must give what the prefix cache does. The chunks are alike, so this holds on any backend."""
    _, outputs = ask(llm)
    prompts = [PROMPT, next_turn(outputs)]
    assert ask(llm, prompts[1])[0] == (107 if family in RECURRENT else 96)
    from_memory = [ask(llm, prompt) for prompt in prompts]
    assert [cached for cached, _ in from_memory] == ([99, 116] if family in RECURRENT else [96, 112])
    for prompt, expected in zip(prompts, from_memory, strict=True):
        llm.reset_prefix_cache()
        assert ask(llm, prompt) == expected


@pytest.mark.parametrize("family", slow_except(RECURRENT + PAGED, quick=["qwen3_5", "gemma4, experts"]))
def test_after_a_restart_the_next_turn_is_as_cached_as_before_and_no_token_changes(make_llm, folder_of, family):
    _, outputs = ask(make_llm(folder_of(family), **FOLDER))
    local, restarted = make_llm(folder_of(family)), make_llm(folder_of(family), **FOLDER)
    assert ask(local)[1] == outputs
    cached, _ = found = ask(restarted, next_turn(outputs))
    assert found == ask(local, next_turn(outputs))
    assert cached == restarted.core.load.loaded_tokens == (107 if family in RECURRENT else 96)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "knobs"),
    [
        ("qwen3_5", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("qwen3_5", {"backend": "reference"}),
        ("qwen3_5", {"speculative_config": {"method": "ngram"}, "max_num_batched_tokens": 23}),
        ("lfm2", {"backend": "triton", "enforce_eager": True, "max_num_batched_tokens": 128}),
        ("mamba2", {"tensor_parallel_size": 2}),
        ("nemotron_h", {"pipeline_parallel_size": 3, "layers": [1, 1, 3]}),  # the second stage has no cache
        ("deepseek_v3", {"tensor_parallel_size": 2}),
        ("gemma4, experts", {"tensor_parallel_size": 2}),
        ("gemma4, small", {"backend": "reference"}),
    ],
    ids=str,
)
def test_each_layout_reads_its_cache_back(make_llm, folder_of, family, knobs):
    check_the_next_turn(make_llm(folder_of(family), **FOLDER, **knobs), family)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "cached"), [("qwen3_5", 99), ("deepseek_v3", 80)])
def test_mtp_layers_get_their_own_cache_back_too(make_llm, tmp_path, family, cached):
    checkpoint = mtp.MtpCheckpoint(tmp_path / "model", family)
    first, restarted = (make_llm(checkpoint.folder, **FOLDER, **mtp.settings()) for _ in range(2))
    _, expected = ask(first)
    seen = mtp.watch_logits(restarted)
    assert ask(restarted) == (cached, expected) and seen
    for tokens, drafted, logits in seen:
        assert (logits - checkpoint.draft_logits(tokens, drafted)).abs().max() < 2e-3


@pytest.mark.slow
def test_a_state_in_many_entries_passes_through_each_server(make_llm, folder_of, monkeypatch):
    monkeypatch.setattr(connector, "_STATE_ENTRY_BYTES", 1)
    check_the_next_turn(make_llm(folder_of("mamba2"), offload="store"), "mamba2")
    with real_redis() as url:
        check_the_next_turn(make_llm(folder_of("mamba2"), offload="store", kv_store={"url": url}), "mamba2")


@pytest.mark.parametrize("damage", ["removed", slow("flipped")])
def test_no_damaged_entry_leads_to_a_wrong_state(make_llm, folder_of, damage):
    llm = make_llm(folder_of("lfm2"), **FOLDER)
    _, expected = ask(llm, PROMPT[:40])
    hits = set()
    for victim in sorted(Path("kv/kv-v1/entries").glob("*/*")):
        content = victim.read_bytes()
        victim.unlink()
        if damage == "flipped":
            victim.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        llm.reset_prefix_cache()
        cached, outputs = ask(llm, PROMPT[:40])
        assert outputs == expected
        hits.add(cached)
        llm.reset_prefix_cache()
        assert ask(llm, PROMPT[:40]) == (39, expected)  # it has been written again
    assert hits == {0, 39} and bool(llm.core.load.corrupt) == (damage == "flipped")


@pytest.mark.slow
def test_states_with_another_layout_stay_apart(make_llm, folder_of):
    others = [{"speculative_config": {"method": "ngram"}}, {"backend": "reference"}, {"block_size": 32}]
    hits = [ask(make_llm(folder_of("qwen3_5"), **FOLDER, **knobs))[0] for knobs in ({}, *others, {})]
    assert hits == [0, 0, 0, 0, 99]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "mamba2", *PAGED])
def test_two_pools_give_the_tokens_of_a_single_engine(make_llm, folder_of, family):
    async def last(engine):
        return [each async for each in engine.generate(PROMPT, PARAMS)][-1]

    split = {"prefill": 1, "min_prompt_tokens": 1}
    with AsyncLLM(folder_of(family), cache_memory="16MiB", threads=1, disaggregation=split) as engine:
        output = asyncio.run(last(engine))
        totals = engine._frontend.cores.totals
    assert (output.num_cached_tokens, output.outputs) == ask(make_llm(folder_of(family)))
    assert (totals["loaded_tokens"], totals["computed_tokens"], totals["missing"]) == (96, 97 + 4, 0)


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"disaggregation": {"prefill": 1, "prefill_tensor": 2}}, "remove disaggregation.prefill_tensor"),
        ({"offload": "store", "kv_store": {"max_size": "16KiB"}}, "raise kv_store.max_size"),
    ],
    ids=["tensor sizes", "small store"],
)
def test_settings_under_which_no_state_could_be_loaded_are_refused(folder_of, knobs, message):
    config = EngineConfig.of(folder_of("mamba2"), knobs)
    with pytest.raises(ConfigError, match=message):
        Footprint.of_workers(config, hub.model_spec(config.model, folder_of("mamba2")), None)
