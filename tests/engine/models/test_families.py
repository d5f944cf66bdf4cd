"""A tiny checkpoint of each family against transformers, and real weights against their own libraries."""

import copy
import functools
import json
import re

import pytest
import torch
import transformers

from support.families import FAMILIES, GENERATORS, ORIGINAL, WINDOW, save_family, scored, worst_error, worst_of_prompts
from support.marks import slow, slow_except
from support.models import edit_json, last_logits, random_prompt
from support.pretend_gpu import faithful_interpreter
from tune.engine import LLM, ConfigError, SamplingParams
from tune.engine.models import families

TOLERANCE = 2e-3
pytestmark = pytest.mark.filterwarnings("ignore:.* workers with", "ignore::RuntimeWarning")


@pytest.fixture(scope="module")
def checkpoint_of(tmp_path_factory):
    """Returns a family's folder and transformers' model, which are made once."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp("family")
        return folder, save_family(folder, name)

    return save


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("family", GENERATORS)
def test_logits_match_in_chunks_past_the_window_and_the_original_length(make_llm, checkpoint_of, family, backend):
    folder, model = checkpoint_of(family)
    assert worst_of_prompts(make_llm(folder, backend=backend, max_num_batched_tokens=53), model) < TOLERANCE


@pytest.mark.parametrize("family", GENERATORS)
def test_logits_match_from_a_cache_hit(make_llm, checkpoint_of, family):
    """The hit covers an earlier prompt and its answer, so it ends inside a block."""
    folder, model = checkpoint_of(family)
    llm = make_llm(folder)
    (first,) = scored(llm, [random_prompt(ORIGINAL + 20)], new_tokens=7)
    prompt = first.prompt_token_ids + first.outputs[0].token_ids + random_prompt(5, seed=1)
    computed = llm.core.load.computed_tokens
    got = last_logits(llm, prompt)
    assert llm.core.load.computed_tokens - computed == (6 if llm.info.groups.state else 16)
    torch.testing.assert_close(got, model(torch.tensor([prompt])).logits[0, -1], atol=TOLERANCE, rtol=0)


@pytest.mark.parametrize("family", slow_except(GENERATORS, quick=["mistral"]))
def test_logits_match_on_triton(make_llm, checkpoint_of, family):
    folder, model = checkpoint_of(family)
    prompt = random_prompt(ORIGINAL + 2)
    with faithful_interpreter():
        llm = make_llm(folder, backend="triton", enforce_eager=True, max_num_batched_tokens=32)
        got = last_logits(llm, prompt)
    torch.testing.assert_close(got, model(torch.tensor([prompt])).logits[0, -1], atol=TOLERANCE, rtol=0)


@pytest.mark.usefixtures("forked_engines")
@pytest.mark.parametrize("family", slow_except(GENERATORS, quick=["gpt2", "qwen3_5_moe"]))
def test_logits_match_with_tensor_2(checkpoint_of, family):
    folder, model = checkpoint_of(family)
    llm = LLM(folder, tensor=2, max_num_batched_tokens=53, cache_memory="16MiB")
    assert worst_of_prompts(llm, model) < TOLERANCE


def with_rounded_weights(model, knobs):
    model = copy.deepcopy(model)
    for weight in (each for each in model.state_dict().values() if each.dim() > 1):
        step = weight.abs().amax(-1, keepdim=True) / 127
        weight.copy_((weight / step).round() * step if "quantization" in knobs else weight.bfloat16())
    return model


@pytest.mark.parametrize("knobs", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
@pytest.mark.parametrize("family", slow_except(GENERATORS, quick=["gemma2", "qwen3_moe"]))
def test_rounded_weights_stay_close_and_keep_their_tokens_in_any_batch(make_llm, checkpoint_of, family, knobs):
    folder, model = checkpoint_of(family)
    prompts = [random_prompt(length, length) for length in (3, 90, 270)]
    together = scored(make_llm(folder, max_num_batched_tokens=37, threads=2, **knobs), prompts)
    eager = make_llm(folder, enforce_eager=True, block_size=32, threads=1, **knobs)
    assert [each.outputs for each in together] == [scored(eager, [prompt])[0].outputs for prompt in prompts]
    tokens = torch.tensor(prompts[1])
    got = torch.tensor(
        [found[token].logprob for found, token in zip(together[1].prompt_logprobs[1:], prompts[1][1:], strict=True)]
    )
    expected, rounded = (
        each(tokens[None]).logits[0].log_softmax(1)[range(len(got)), tokens[1:]]
        for each in (model, with_rounded_weights(model, knobs))
    )
    # Some of these models magnify any error. The engine also rounds activations and keys.
    assert 0 < (got - expected).abs().median() < max(0.12, 3 * (rounded - expected).abs().median())


@pytest.mark.parametrize("family", GENERATORS)
def test_the_plan_counts_the_parameters(checkpoint_of, family):
    folder, model = checkpoint_of(family)
    of_text = (each for name, each in model.named_parameters() if not re.search("vision|visual|multi_modal", name))
    assert families.read(json.loads((folder / "config.json").read_text())).parameters == sum(map(torch.numel, of_text))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("mistral", {"sliding_window": WINDOW + 1}),
        ("qwen2", {"layer_types": None, "max_window_layers": 2}),
        ("gemma2", {"attn_logit_softcapping": 3.1}),
        ("llama, yarn", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0}}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("gpt_oss", {"swiglu_limit": 1.6}),
        ("deepseek_v3", {"topk_group": 3}),
        ("deepseek_v3", {"rope_interleave": False}),
        ("mamba2", {"time_step_limit": [0.02, 0.065]}),
        ("granite 4", {"residual_multiplier": 0.61}),
    ],
    ids=str,
)
def test_a_small_mistake_would_show(make_llm, tmp_path, name, changes):
    model = save_family(tmp_path, name)
    edit_json(tmp_path / "config.json", **changes)
    assert worst_of_prompts(make_llm(tmp_path), model) > 5 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "parameter"),
    [
        ("gpt_oss", "sinks"),
        ("qwen3_5_moe", "shared_expert_gate"),
        ("qwen3_5", "in_proj_b"),
        ("glm4_moe", "correction_bias"),
        ("gemma4, experts", "per_expert_scale"),
        *((name, "A_log") for name in ("qwen3_5", "mamba2", "jamba", "nemotron_h")),
    ],
)
def test_a_small_change_of_a_gate_a_sink_or_a_decay_would_show(make_llm, tmp_path, name, parameter):
    model = save_family(tmp_path, name)
    for each_name, tensor in model.state_dict().items():
        if parameter in each_name:
            tensor[::2] *= 0.8
    assert worst_of_prompts(make_llm(tmp_path), model) > 5 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        (
            "gemma3",
            {
                "rope_theta": 5e3,
                "rope_local_base_freq": 100,
                "rope_scaling": {"rope_type": "linear", "factor": 8},
                "sliding_window_pattern": 3,
            },
        ),
        ("gemma2", {"rope_theta": 1e4}),
        (
            "llama, yarn",
            {"rope_theta": 500, "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64}},
        ),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1] * 8, "long_factor": [*range(2, 10)]}}),
        ("qwen3_moe", {"num_local_experts": None, "num_experts": 7}),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_spellings_of_published_configs_are_the_same_model(make_llm, tmp_path, name, changes):
    model = save_family(tmp_path, name)
    edit_json(tmp_path / "config.json", rope_parameters=None, layer_types=None, **changes)
    assert worst_of_prompts(make_llm(tmp_path), model) < TOLERANCE


@pytest.mark.parametrize("knobs", [{}, {"max_model_len": ORIGINAL}, {"backend": "reference"}], ids=str)
def test_longrope_takes_its_short_factors_for_a_short_sequence(make_llm, tmp_path, knobs):
    model = save_family(tmp_path, "phi3")
    assert worst_of_prompts(make_llm(tmp_path, **knobs), model, [50]) < TOLERANCE


@pytest.mark.parametrize(
    "knobs",
    [
        {},
        {"async_scheduling": True, "max_num_batched_tokens": 20},
        {"speculative_config": {"method": "ngram", "adaptive": False, "prompt_lookup_min": 1}},
        slow({"backend": "triton"}),
    ],
    ids=str,
)
def test_longrope_turns_to_its_long_factors_where_an_answer_outgrows_the_short_ones(make_llm, tmp_path, knobs):
    """Short and long sequences share a batch, and the beginning of their prompts."""
    model, text = save_family(tmp_path, "phi3"), random_prompt(8) * 9
    prompts = [text[:length] for length in (ORIGINAL - 4, ORIGINAL + 1, ORIGINAL, 40)]
    params = SamplingParams(temperature=0, max_tokens=7, ignore_eos=True, logprobs=0)
    with faithful_interpreter():
        outputs = make_llm(tmp_path, **knobs).generate(prompts, params, use_tqdm=False)
    for tokens, output in zip(prompts, outputs, strict=True):
        for token, logprobs in zip(output.outputs[0].token_ids, output.outputs[0].logprobs, strict=True):
            expected = model(torch.tensor([tokens])).logits[0, -1].log_softmax(0)[token].item()
            assert abs(logprobs[token].logprob - expected) < TOLERANCE
            tokens.append(token)


@pytest.mark.parametrize("config_name", sorted({config_name for config_name, _ in FAMILIES.values()}))
def test_a_config_that_states_nothing_has_transformers_defaults(config_name):
    needed = {"Glm4Moe": {"head_dim": 128}, "Mistral3": {"text_config": {"model_type": "mistral"}}}.get(config_name, {})
    config = getattr(transformers, f"{config_name}Config")(**copy.deepcopy(needed))
    assert families.read({"model_type": config.model_type} | needed) == families.read(config.to_dict())


def test_bloom_can_take_its_residual_after_the_norm(make_llm, tmp_path):
    model = save_family(tmp_path, "bloom", apply_residual_connection_post_layernorm=True)
    assert worst_of_prompts(make_llm(tmp_path), model) < TOLERANCE


@pytest.mark.usefixtures("forked_engines")
@pytest.mark.parametrize(
    ("name", "stages"),
    [("gemma3", 2), slow("qwen3_5", 3), slow("nemotron_h", 5), slow("gemma4, experts", 2), slow("deepseek_v3", 2)],
)
def test_stages_share_out_layers_of_all_kinds(tmp_path, name, stages):
    model = save_family(tmp_path, name)
    llm = LLM(tmp_path, pipeline=stages, max_num_batched_tokens=53, cache_memory="4MiB")
    assert worst_of_prompts(llm, model) < TOLERANCE


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "falcon"}, "'falcon'; supported: .*llama, .*mistral"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq' is not supported; supported: auto-round, awq"),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification; supported"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "LlamaForQuestionAnswering; supported"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "'dynamic' is not supported; supported: default, linear"),
        ({"partial_rotary_factor": 0.75}, "partial_rotary_factor=0.75"),
        ({"num_key_value_heads": 5}, "cannot share 5"),
        ({"model_type": "olmo3", "rope_parameters": {"rope_type": "yarn"}}, "under full_attention"),
    ],
)
def test_what_cannot_run_is_refused_without_its_weights(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | changes))
    with pytest.raises(ConfigError, match=message):
        LLM(tmp_path, implementation="native")


@pytest.mark.slow
def test_gpt2_agrees_with_transformers(make_llm):
    name, text = "openai-community/gpt2", "The tower is 324 metres tall, about the same height as an 81-storey building"
    model, llm = transformers.AutoModelForCausalLM.from_pretrained(name).eval(), make_llm(name, cache_memory="96MiB")
    (output,) = scored(llm, [text], new_tokens=12)
    assert worst_error(output, model) < TOLERANCE
    ids = torch.tensor([output.prompt_token_ids])
    greedy = model.generate(ids, do_sample=False, max_new_tokens=12, pad_token_id=0)[0, ids.shape[1] :].tolist()
    (output,) = llm.generate(text, SamplingParams(temperature=0, max_tokens=12), use_tqdm=False)
    assert output.outputs[0].token_ids == greedy
