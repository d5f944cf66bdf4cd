"""Checkpoints that auto-round, GPTQModel, ModelOpt and an early compressed-tensors wrote. See written/make.py."""

import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from support.families import scored
from support.marks import slow_except
from support.models import edit_json, last_logits, save_tokenizer
from support.pretend_gpu import faithful_interpreter
from support.quantized_checkpoints import edit_quantization, edit_tensors, open_weights, relative_error, tensors_in
from tune.engine import LLM, ConfigError

pytestmark = pytest.mark.filterwarnings("ignore:.* workers with")

WRITTEN = Path(__file__).parent / "written"
NAMES = sorted(file.parent.name for file in WRITTEN.glob("*/config.json"))
PROMPT = list(range(2, 60, 3))
DOWN = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def tokenizer_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    save_tokenizer(folder)
    return folder


@pytest.fixture
def copy_of(tmp_path, tokenizer_folder):
    def copy(name):
        shutil.copytree(WRITTEN / name, tmp_path / name, dirs_exist_ok=True)
        return shutil.copytree(tokenizer_folder, tmp_path / name, dirs_exist_ok=True)

    return copy


def assert_as_expected(folder):
    """Each matrix, times the random vector that make.py used, is what the independent dequantizer's gave."""
    expected = load_file(folder / "expected.safetensors")
    spec, weights = open_weights(folder)
    for name in weights.names:
        matrix = weights.peek(name)
        weight = weights.take_as_stored(name, *matrix.shape)
        module = name.removesuffix(".weight")
        if module not in expected:
            assert isinstance(weight, torch.Tensor)
            # auto-round lists this head as quantized, and stores it dequantized.
            assert spec.quantization.format_of(name) is None or (folder.name, module) == ("auto_round_gptq", "lm_head")
            continue
        inputs = matrix.shape[1]
        probe = torch.randn(inputs, 1, generator=torch.Generator().manual_seed(inputs), dtype=torch.float64)
        torch.testing.assert_close((matrix.double() @ probe).float(), expected.pop(module), atol=1e-6, rtol=1e-6)
        assert weight[3:21].dequantize().equal(matrix[3:21])
        planned = spec.quantization.format_of(name)
        assert weight.format == planned or (weight.columns is not None and weight.format.bits == planned.bits)
    assert list(expected) == ["logits"]


def test_every_writers_files_are_there():
    assert len(NAMES) == 12


@pytest.mark.parametrize("name", NAMES)
def test_weights_are_an_independent_dequantizers(name):
    assert_as_expected(WRITTEN / name)


@pytest.mark.parametrize("name", slow_except(NAMES, quick=["awq", "gptq_act_order", "modelopt_mixed"]))
def test_logits_are_those_of_transformers(make_llm, copy_of, name):
    folder = copy_of(name)
    native, reference = (
        last_logits(make_llm(folder, backend=backend, dtype="float32"), PROMPT) for backend in ("native", "reference")
    )
    assert relative_error(native, reference) < 0.03
    assert relative_error(native, load_file(folder / "expected.safetensors")["logits"]) < 0.08


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["awq", "gptq_act_order", "modelopt_mixed"])
def test_triton_gives_those_logits_too(make_llm, copy_of, name):
    folder = copy_of(name)
    with faithful_interpreter():
        llm = make_llm(folder, backend="triton", dtype="float32", enforce_eager=True, max_num_batched_tokens=32)
        got = last_logits(llm, PROMPT)
    assert relative_error(got, load_file(folder / "expected.safetensors")["logits"]) < 0.08


@pytest.mark.filterwarnings("ignore:The weights are random")
def test_dummy_weights_need_only_the_config(make_llm, copy_of):
    folder = copy_of("modelopt_mixed")
    (folder / "model.safetensors").unlink()
    logits = last_logits(make_llm(folder, load_format="dummy"), PROMPT)
    assert logits.isfinite().all() and logits.std() > 0


@pytest.mark.usefixtures("forked_engines")
@pytest.mark.parametrize("name", slow_except(["gptq_act_order", "awq", "gptq_v2"], quick=["gptq_act_order"]))
def test_two_ranks_give_those_logits_too(copy_of, name):
    folder = copy_of(name)
    (output,) = scored(LLM(folder, tensor=2, dtype="float32", cache_memory="16MiB"), [PROMPT], new_tokens=1)
    wanted = load_file(folder / "expected.safetensors")["logits"].log_softmax(0)
    assert max(abs(got.logprob - wanted[token]) for token, got in output.outputs[0].logprobs[0].items()) < 0.15


@pytest.mark.parametrize("name", ["modelopt_nvfp4", "modelopt_mixed"])
def test_either_of_modelopts_configs_is_enough(copy_of, name):
    edit_json(copy_of(name) / "config.json", quantization_config=None)
    assert_as_expected(folder := Path(name))
    (copy_of(name) / "hf_quant_config.json").unlink()
    assert_as_expected(folder)


def test_a_config_and_tensors_that_disagree_on_being_quantized_are_refused(make_llm, copy_of, tiny):
    folder = copy_of("awq")
    wide = shutil.copytree(tiny, "wide")
    edit_json(Path(wide, "config.json"), **json.loads((folder / "config.json").read_text()))
    with pytest.raises(ConfigError, match="none of its tensors is"):
        make_llm(wide)
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(ConfigError, match=r"it has \S+\.qweight, but its config\.json has no quantization_config"):
        make_llm(folder)


def test_a_bias_that_the_model_lacks_is_dropped_only_if_it_is_zero(make_llm, copy_of):
    folder = copy_of("gptq")
    edit_tensors(folder, {f"{DOWN}.bias": torch.zeros(64).half()})
    assert_as_expected(folder)
    edit_tensors(folder, {f"{DOWN}.bias": torch.ones(64).half()})
    with pytest.raises(ConfigError, match=f"does not use: {DOWN}.bias"):
        make_llm(folder)


def test_zero_biases_that_the_model_has_are_kept(copy_of):
    folder = copy_of("gptq")
    edit_json(folder / "config.json", mlp_bias=True)
    edit_tensors(folder, {f"{DOWN}.bias": torch.zeros(64).half()})
    assert f"{DOWN}.bias" in open_weights(folder)[1].names


def test_zero_points_in_the_other_gptq_format_are_refused(copy_of):
    folder = copy_of("gptq")
    edit_quantization(folder, checkpoint_format="gptq_v2")
    with pytest.raises(ConfigError, match="qzeros gives all groups the zero point 7, but symmetric int4 has 8"):
        open_weights(folder)


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("awq", "qzeros", None, "lacks the tensor .*down_proj.qzeros"),
        ("awq", "qweight", None, "lacks the tensor .*down_proj.qweight"),
        ("awq", "qweight", torch.Tensor.long, "qweight is torch.int64, but its quantization needs torch.int32"),
        ("awq", "scales", lambda scales: scales.T, r"scales has shape \(64, 3\), but .* imply \(3, 64\)"),
        ("gptq_act_order", "g_idx", None, "lacks the tensor .*down_proj.g_idx"),
        ("gptq_act_order", "g_idx", lambda groups: groups + 1, "g_idx names the group 2, but there are only 2"),
        ("gptq_act_order", "g_idx", lambda groups: groups - 1, "g_idx names the group -1"),
        ("gptq_act_order", "g_idx", lambda groups: groups[1:], r"g_idx has shape \(95,\)"),
        ("compressed_act_order", "weight_zero_point", None, "lacks the tensor .*down_proj.weight_zero_point"),
        ("compressed_act_order", "weight_shape", torch.tensor([64, 1 << 40]), r"weight_packed has shape \(64, 12\)"),
        ("modelopt_fp8", "weight_scale", None, "lacks the tensor .*down_proj.weight_scale"),
        ("modelopt_fp8", "weight_scale", torch.ones(3), r"weight_scale has shape \(3,\)"),
        ("modelopt_fp8", "weight", lambda codes: codes.to(torch.float8_e5m2), "weight is torch.float8_e5m2"),
        ("modelopt_fp8", "pre_quant_scale", torch.ones(96), "down_proj.pre_quant_scale has no place"),
        ("modelopt_nvfp4", "weight_scale_2", None, "lacks the tensor .*down_proj.weight_scale_2"),
    ],
)
def test_an_inconsistent_module_is_refused_before_any_is_loaded(copy_of, name, part, change, message):
    folder = copy_of(name)
    edit_tensors(folder, {f"{DOWN}.{part}": change})
    with pytest.raises(ConfigError, match=message):
        open_weights(folder)


def test_a_scale_that_is_not_a_number_is_refused(make_llm, copy_of):
    folder = copy_of("awq")
    edit_tensors(folder, {f"{DOWN}.scales": lambda scales: scales.index_fill(1, torch.tensor([5]), torch.nan)})
    with pytest.raises(ConfigError, match=r"down_proj\.weight in .* holds NaN"):
        make_llm(folder)


@pytest.mark.parametrize("name", slow_except(NAMES, quick=["gptq_act_order", "modelopt_mixed"]))
def test_a_tensor_of_any_other_shape_or_type_is_refused_or_changes_nothing(copy_of, name):
    chooser = random.Random(0)
    changes = [
        lambda tensor: None,
        lambda tensor: tensor.flatten()[:0],
        lambda tensor: tensor.flatten()[0],
        lambda tensor: tensor[None],
        lambda tensor: torch.stack([tensor, tensor]),
        lambda tensor: torch.atleast_2d(tensor)[1:],
        lambda tensor: torch.atleast_2d(tensor)[:, :-1],
        lambda tensor: torch.atleast_2d(tensor)[:1, :1],
        lambda tensor: tensor.float().to(torch.int16),
    ]
    parts = sorted(each for each in tensors_in(WRITTEN / name) if "_proj" in each and "input_scale" not in each)
    _, original = open_weights(WRITTEN / name)
    for _ in range(40):
        folder = copy_of(name)
        part = chooser.choice(parts)
        edit_tensors(folder, {part: chooser.choice(changes)})
        weight_name = f"{part.rpartition('.')[0]}.weight"
        wanted = original.peek(weight_name)
        try:
            got = open_weights(folder)[1].take(weight_name, *wanted.shape)
        except ConfigError as error:
            assert part.rpartition(".")[0] in str(error)
        else:
            assert got.equal(wanted), part
