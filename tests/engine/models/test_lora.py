"""Adapters against PEFT."""

import contextlib
import os
import shutil
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from support.families import save_adapter, save_family, scored, worst_error
from support.marks import slow, slow_except
from support.models import edit_json, random_prompt
from support.pretend_gpu import faithful_interpreter
from support.quantized_checkpoints import UNLIKE_LLAMA
from tune.engine import LLM, ConfigError, LoRARequest, RequestError, SamplingParams
from tune.engine.launch.local_engine import LocalEngine

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
pytestmark = pytest.mark.filterwarnings("ignore:.* workers with", "ignore::RuntimeWarning", "ignore:fan_in_fan_out")


def save_all(folder, family):
    """Returns PEFT's model for each name, and the engine's knob."""
    base = save_family(folder / "base", family)
    some = ["q_proj", "v_proj", "down_proj"] if family == "qwen2" else "all-linear"
    patterns = {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {r"layers\.1\..*_proj": 30}}
    models = {
        None: base,
        "a": save_adapter(folder / "a", base, 1, r=20, lora_alpha=16),
        "b": save_adapter(folder / "b", base, 2, r=5, use_rslora=True, target_modules=some, **patterns),
    }
    return models, {name: str(folder / name) for name in "ab"}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    models, adapters = save_all(folder, "qwen2")
    return SimpleNamespace(folder=folder / "base", models=models, adapters=adapters)


def assert_a_mixed_batch_matches(llm, models, length=60, new_tokens=4):
    names, prompt = ["a", None, "b", "a"], random_prompt(length)
    outputs = scored(llm, [prompt, prompt, prompt, prompt[:3]], new_tokens, lora_request=names)
    assert max(worst_error(output, models[name]) for output, name in zip(outputs, names, strict=True)) < 2e-3
    assert worst_error(outputs[0], models[None]) > 0.1 < worst_error(outputs[2], models["a"])


@pytest.mark.parametrize(
    "knobs", [{}, {"backend": "reference"}, {"tensor": 2, "pipeline": 2}, {"max_loras": 1}], ids=str
)
@pytest.mark.usefixtures("forked_engines")
def test_a_batch_of_two_adapters_and_the_base_matches_peft(qwen, knobs):
    llm = LLM(qwen.folder, adapters=qwen.adapters, cache_memory="8MiB", max_num_batched_tokens=150, **knobs)
    assert_a_mixed_batch_matches(llm, qwen.models)


def test_it_matches_on_triton(make_llm, qwen):
    with faithful_interpreter():
        llm = make_llm(qwen.folder, adapters=qwen.adapters, backend="triton", max_lora_rank=20)
        assert_a_mixed_batch_matches(llm, qwen.models, length=9, new_tokens=1)


@pytest.mark.parametrize("family", ["phi3", "gpt2", "bloom", "gemma3"])
def test_joined_transposed_and_renamed_projections_match(make_llm, tmp_path, family):
    models, adapters = save_all(tmp_path, family)
    assert_a_mixed_batch_matches(make_llm(tmp_path / "base", adapters=adapters, max_model_len=64), models)


# PEFT adapts no out_proj of a Mamba-2 or a Nemotron. The others' "all-linear" has modules that cannot be adapted here.
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
TARGETS = {
    "qwen3_next": r".*(attn\.(in_proj_\w+|\w+_proj)|shared_expert_gate)",
    "gemma4, small": r".*layers.*(_proj|_gate|_projection)",
    "gemma4, experts": r".*(attn|mlp)\.\w+_proj",
    "deepseek_v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"],
    "deepseek_v3, plain": ["q_proj", "kv_a_proj_with_mqa", "o_proj"],
    "glm4_moe": ATTENTION,
    "minimax_m2": ATTENTION,
    "mamba2": ["in_proj"],
    "jamba": r".*(attn\.\w+|mamba\.(in|x|out)|forward\.\w+)_proj",  # transformers passes over an adapter of dt_proj
    "nemotron_h": [*ATTENTION, "in_proj", "up_proj", "down_proj"],
    "nemotron_h, latent experts": ["fc1_latent_proj", "fc2_latent_proj"],
}


def error_with_an_adapter(make_llm, folder, family, **knobs):
    base = save_family(folder / "base", family)
    adapted = save_adapter(folder / "a", base, 1, r=4, target_modules=TARGETS.get(family, "all-linear"))
    llm = make_llm(folder / "base", adapters={"a": str(folder / "a")}, max_model_len=64, **knobs)
    (output,) = scored(llm, [random_prompt(30)], lora_request="a")
    assert worst_error(output, base) > 0.05
    return worst_error(output, adapted)


@pytest.mark.parametrize("family", slow_except(UNLIKE_LLAMA, quick=["qwen3_5"]))
def test_gates_recurrences_latents_and_shared_experts_match(make_llm, tmp_path, family):
    assert error_with_an_adapter(make_llm, tmp_path, family) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "deepseek_v3", "granite 4", "jamba", "nemotron_h, latent experts"])
@pytest.mark.usefixtures("forked_engines")
def test_they_match_on_two_ranks(tmp_path, family):
    assert error_with_an_adapter(LLM, tmp_path, family, tensor=2, cache_memory="16MiB") < 2e-3


@pytest.mark.parametrize(
    ("family", "module"),
    [
        ("deepseek_v3", "kv_b_proj"),
        slow("qwen3_next", r"mlp\.experts"),
        slow("gemma4, small", "per_layer_model_projection"),
        slow("gemma4, experts", r"router\.proj"),
    ],
)
def test_a_module_that_cannot_be_adapted_is_refused_by_name(tmp_path, family, module):
    save_adapter(tmp_path / "a", save_family(tmp_path / "base", family), 1, r=4)
    with pytest.raises(ConfigError, match=rf"it adapts \S*{module}.*merge_and_unload"):
        LLM(tmp_path / "base", adapters={"a": str(tmp_path / "a")})


@pytest.mark.parametrize("knobs", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_an_answer_depends_neither_on_its_neighbours_nor_on_the_room_for_adapters(make_llm, qwen, knobs):
    llm = make_llm(qwen.folder, adapters=qwen.adapters, max_num_batched_tokens=19, **knobs)
    names = ["b", None, "a", "b"]
    prompts = [random_prompt(30 + i, i) for i in range(4)]
    together = [each.outputs for each in scored(llm, prompts, lora_request=names)]
    assert together == [
        scored(llm, [prompt], lora_request=name)[0].outputs for prompt, name in zip(prompts, names, strict=True)
    ]
    assert together[1] == scored(make_llm(qwen.folder, **knobs), [prompts[1]])[0].outputs


def test_blocks_are_shared_only_within_an_adapter(make_llm, qwen):
    llm, prompt = make_llm(qwen.folder, adapters=qwen.adapters), random_prompt(40)
    names = [None, "a", "b", "a", None, LoRARequest("same files", 1, qwen.adapters["b"])]
    outputs = [llm.generate(prompt, GREEDY, use_tqdm=False, lora_request=name)[0] for name in names]
    assert [each.num_cached_tokens for each in outputs] == [0, 0, 0, 32, 32, 32]
    assert [each.outputs for each in outputs[3:]] == [outputs[i].outputs for i in (1, 0, 2)]


def test_changed_files_fail_only_their_requests_and_leave_nothing_in_the_cache(make_llm, qwen):
    shutil.copytree(qwen.adapters["a"], "own")
    llm, prompt = make_llm(qwen.folder, adapters={"own": "./own"}, max_num_batched_tokens=20), random_prompt(60)
    shutil.copytree(qwen.adapters["b"], "own", dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="files have changed"):
        failed, other = llm.generate([prompt, prompt], GREEDY, use_tqdm=False, lora_request=["own", None])
    assert (failed.outputs[0].finish_reason, other.outputs[0].finish_reason) == ("error", "length")
    shutil.copytree(qwen.adapters["a"], "own", dirs_exist_ok=True)
    os.utime("own/adapter_model.safetensors")
    again = llm.generate(prompt, GREEDY, use_tqdm=False, lora_request="own")[0]
    expected = make_llm(qwen.folder, adapters=qwen.adapters).generate(prompt, GREEDY, use_tqdm=False, lora_request="a")[
        0
    ]
    assert (again.outputs, again.num_cached_tokens) == (expected.outputs, 0)


@pytest.mark.usefixtures("forked_engines")
def test_a_request_fails_if_only_another_stage_than_the_last_cannot_read_its_adapter(qwen, monkeypatch):
    """The path is relative, and so leads elsewhere for a worker that has started in another folder."""
    shutil.copytree(qwen.adapters["a"], "last/a")
    os.mkdir("first")
    start, folders = LocalEngine.start, iter(map(os.path.abspath, ["first", "last"]))

    def start_elsewhere(self, *arguments):
        with contextlib.chdir(next(folders)):
            return start(self, *arguments)

    monkeypatch.setattr(LocalEngine, "start", start_elsewhere)
    llm = LLM(qwen.folder, adapters=qwen.adapters, pipeline=2, cache_memory="8MiB")
    listed = llm._adapters._listed
    monkeypatch.setitem(listed, "a", replace(listed["a"], source="./a"))
    with pytest.warns(UserWarning, match="there is no folder"):
        outputs = llm.generate([random_prompt(40)] * 2, GREEDY, use_tqdm=False, lora_request=["a", "b"])
    assert [each.outputs[0].finish_reason for each in outputs] == ["error", "length"]


@pytest.mark.parametrize(
    ("changes", "renamed", "message"),
    [
        ({"use_dora": True}, None, "use_dora=True"),
        ({"peft_type": "IA3"}, None, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, None, "pissa"),
        ({}, ("model.layers.0.self_attn.q_proj", "lm_head"), "it adapts lm_head"),
        ({}, ("layers.0.mlp.up_proj.lora_A.weight", "norm.weight"), "it has the tensor"),
        ({}, ("layers.2.", "layers.3."), "it adapts model.layers.3"),
        ({}, ("0.mlp.up_proj", "0.mlp.down_proj"), "is for another model"),
    ],
)
def test_an_adapter_that_cannot_be_honoured_is_refused_by_name(qwen, tmp_path, changes, renamed, message):
    own = shutil.copytree(qwen.adapters["a"], tmp_path / "own")
    edit_json(own / "adapter_config.json", **changes)
    if renamed:
        file = own / "adapter_model.safetensors"
        tensors = load_file(file)
        save_file({name.replace(*renamed): each.clone() for name, each in tensors.items()}, file)
    with pytest.raises(ConfigError, match=f"lora.adapters.own: .*{message}"):
        LLM(qwen.folder, adapters={"own": str(own)})


def test_a_missing_adapter_or_too_little_room_is_refused(make_llm, qwen):
    with pytest.raises(ConfigError, match=r"rank 20; raise lora\.max_lora_rank"):
        make_llm(qwen.folder, adapters=qwen.adapters, max_lora_rank=16)
    with pytest.raises(RequestError, match="enable_lora"):
        make_llm(qwen.folder).generate([5], lora_request=LoRARequest("a", 1, qwen.adapters["a"]))
    with pytest.raises(RequestError, match="'c' is neither"):
        make_llm(qwen.folder, enable_lora=True).generate([5], lora_request="c")
