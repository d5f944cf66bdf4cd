"""Models with recurrent layers, end to end: what comes from the cache, and that it changes no token."""

import functools

import pytest

from support.families import RECURRENT, save_family
from support.marks import slow_except
from support.models import random_prompt
from tune.engine import ConfigError, SamplingParams
from tune.engine.protocol import NewRequest, Sampling

# Like Qwen3.5's, it opens the reasoning for the newest turn, and leaves it out of earlier ones.
REWRITING = (
    "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]<think>{% endif %}"
)
NO_CACHE = {"prefix_caching": False, "max_num_seqs": 1}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp("hybrid")
        save_family(folder, name)
        (folder / "chat_template.jinja").write_text(REWRITING)
        return folder

    return save


def seeded(**more):
    return SamplingParams(**{"seed": 5, "max_tokens": 12, "ignore_eos": True, "logprobs": 1} | more)


def answers(llm, prompts, params):
    return [each.outputs for each in llm.generate(prompts, params, use_tqdm=False)]


@pytest.mark.parametrize("family", slow_except(RECURRENT, quick=["qwen3_5", "mamba2"]))
def test_each_turn_of_a_chat_computes_only_the_last_answer_and_the_new_question(make_llm, folder_of, family):
    llm, plain = make_llm(folder_of(family)), make_llm(folder_of(family), **NO_CACHE)
    opening = len(llm.get_tokenizer().encode("[assistant]<think>", add_special_tokens=False))
    messages, earlier = [], opening
    for turn in range(10):
        messages.append({"role": "user", "content": f"question {turn}"})
        (output,) = llm.chat(messages, seeded(max_tokens=5), use_tqdm=False)
        assert output.num_cached_tokens == earlier - opening
        earlier = len(output.prompt_token_ids)
        messages.append({"role": "assistant", "content": f"answer {turn}"})
    assert output.outputs == plain.chat(messages[:-1], seeded(max_tokens=5), use_tqdm=False)[0].outputs


@pytest.mark.parametrize("family", slow_except(RECURRENT, quick=["qwen3_5"]))
@pytest.mark.parametrize(
    "params", [seeded(n=3), SamplingParams(use_beam_search=True, n=3, max_tokens=6)], ids=["n", "beams"]
)
def test_choices_and_beams_share_one_prefill(make_llm, folder_of, family, params):
    llm, prompt = make_llm(folder_of(family)), random_prompt(70)
    assert answers(llm, [prompt], params) == answers(make_llm(folder_of(family), **NO_CACHE), [prompt], params)
    assert llm.core.load.computed_tokens < 2 * len(prompt)


@pytest.mark.parametrize("family", slow_except(RECURRENT, quick=["jamba"]))
def test_rejected_drafts_leave_no_trace_in_the_state(make_llm, folder_of, family):
    drafting = {"method": "ngram", "adaptive": False, "prompt_lookup_min": 1, "num_speculative_tokens": 4}
    llm = make_llm(folder_of(family), speculative_config=drafting)
    prompts, params = [[7, 8, 9] * 9, [9, 7] * 20], seeded(max_tokens=40, allowed_token_ids=[7, 8, 9])
    assert answers(llm, prompts, params) == answers(make_llm(folder_of(family), **NO_CACHE), prompts, params)
    assert 0 < llm.core.load.accepted_tokens < llm.core.load.draft_tokens


@pytest.mark.parametrize("family", slow_except([each for each in RECURRENT if each != "mamba2"], quick=["nemotron_h"]))
def test_preemption_changes_no_token(make_llm, folder_of, family):
    plain = make_llm(folder_of(family), **NO_CACHE)
    info = plain.info
    blocks = 3 * info.groups.blocks_for(20, info.block_size) + 1
    llm = make_llm(folder_of(family), cache_memory=blocks * info.cache_bytes // info.num_blocks, max_model_len=100)
    prompts, params = [random_prompt(20, seed) for seed in range(4)], seeded(max_tokens=60)
    assert answers(llm, prompts, params) == answers(plain, prompts, params)
    assert llm.core.load.preemptions


def test_a_request_that_another_core_began_goes_on_with_the_same_tokens(make_llm, folder_of):
    def run(begun):
        core = make_llm(folder_of("qwen3_5")).core
        core.handle(NewRequest("a", random_prompt(30), 20, Sampling(temperature=1, seed=3), output_token_ids=begun))
        tokens = list(begun)
        while core.has_work:
            tokens += [token for new in core.step() for token in new.token_ids]
        return tokens

    whole = run([])
    assert run(whole[:9]) == whole


@pytest.mark.parametrize(
    ("family", "knobs", "message"),
    [
        ("qwen3_5", {"cache_memory": "20KiB"}, "one request's recurrent state and first block take"),
        ("deepseek_v3", {"kv_cache_dtype": "int8"}, "does not apply to latent attention"),
        ("gemma4, small", {"pipeline": 2}, "use parallel.tensor"),
        ("minimax_m2", {"tensor": 3}, "can be split only 2 ways"),
    ],
)
def test_what_a_kind_of_layer_cannot_have_is_refused(make_llm, folder_of, family, knobs, message):
    with pytest.raises(ConfigError, match=message):
        make_llm(folder_of(family), **knobs)
