"""Models from llama.cpp's converter and quantizer, against transformers and the gguf package's dequantizer."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from support import gguf_files
from support.families import save_adapter, scored, worst_error, worst_of_prompts
from support.gguf_files import SPLIT, changed, original
from support.models import random_prompt
from tune.engine import SamplingParams
from tune.engine.config.model import ModelConfig
from tune.engine.errors import ConfigError
from tune.engine.models.gguf import blocks
from tune.engine.models.gguf.formats import FORMATS
from tune.engine.models.loading import hub
from tune.engine.models.loading.weights import StoredWeights
from tune.kernels.quantized.weight import QuantizedWeight

GENERATORS = "llama llama-joined mistral mixtral qwen2 qwen3 qwen3moe gemma2 gemma3 phi3 gpt2 bloom"
GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
INT8_ERROR = 0.15  # in a logprob, from rounding the activations
Type = gguf.GGMLQuantizationType

pytestmark = pytest.mark.filterwarnings("ignore:The GGUF's")


def spec_of(path, **settings):
    model = ModelConfig(name=str(path), **settings)
    return hub.model_spec(model, hub.locate(model))


def weights_of(path):
    return StoredWeights.of_model(path, spec_of(path, dtype="float32"))


def tokens(llm, prompt=None):
    return llm.generate(prompt or random_prompt(40), GREEDY, use_tqdm=False)[0].outputs[0].token_ids


@pytest.mark.parametrize("name", GENERATORS.split())
def test_each_family_gives_the_originals_logits(make_llm, samples, name):
    llm = make_llm(samples / f"{name}.gguf", dtype="float32", max_model_len=128)
    assert worst_of_prompts(llm, original(samples / name), lengths=(30, 100)) < 2e-3


def test_overrides_change_the_config_that_a_gguf_stands_for(make_llm, samples):
    model = original(samples / "qwen3")
    for norm in (each for each in model.modules() if hasattr(each, "variance_epsilon")):
        norm.variance_epsilon = 0.1
    llm = make_llm(samples / "qwen3.gguf", dtype="float32", max_model_len=128, overrides={"rms_norm_eps": 0.1})
    assert worst_of_prompts(llm, model, lengths=(30,)) < 2e-3


def test_an_encoder_pools_as_its_file_says(make_llm, samples):
    prompt = [2, *range(10, 40), 3]
    (output,) = make_llm(samples / "bert.gguf", dtype="float32").embed([prompt], use_tqdm=False)
    first_state = original(samples / "bert")(torch.tensor([prompt])).last_hidden_state[0, 0]
    torch.testing.assert_close(torch.tensor(output.outputs.embedding), first_state / first_state.norm())


def test_a_decoder_with_a_pooling_and_no_head_only_embeds(samples):
    assert spec_of(samples / "qwen3.gguf").has_head
    assert not spec_of(changed(samples / "qwen3.gguf", "e.gguf", {"qwen3.pooling_type": 3})).has_head


def test_gemma_27b_scales_its_queries_by_its_width(samples):
    """Its config has a query_pre_attn_scalar of 144, which the converter drops."""
    metadata, tensors = gguf_files.read(samples / "gemma2.gguf")
    sizes = {32: 4608, 64: 32 * 2, 48: 1, 300: 300}
    widened = {}
    for name, (content, kind) in tensors.items():
        shape = [sizes[size] for size in (content.shape if kind == Type.F32 else gguf.dequantize(content, kind).shape)]
        widened[name] = np.zeros([32, 4608] if "attn_k" in name or "attn_v" in name else shape, np.float16)
    heads = {"head_count": 32, "head_count_kv": 16, "key_length": 2}
    metadata |= {"gemma2.embedding_length": 4608, "gemma2.feed_forward_length": 1}
    metadata |= {f"gemma2.attention.{key}": value for key, value in heads.items()}
    assert spec_of(gguf_files.write("27b.gguf", metadata, widened)).layers[0].mixer.scale == 144**-0.5


def test_early_mixtral_files_have_a_tensor_for_each_expert(make_llm, samples):
    metadata, tensors = gguf_files.read(samples / "mixtral.gguf")
    for name in [name for name in tensors if "_exps" in name]:
        tensors |= {name.replace("_exps", f".{index}"): each for index, each in enumerate(tensors.pop(name)[0])}
    early = gguf_files.write("early.gguf", metadata, tensors)
    assert tokens(make_llm(early)) == tokens(make_llm(samples / "mixtral.gguf"))


@pytest.mark.parametrize(
    ("name", "dtype", "quantization"),
    [
        ("llama", "float32", None),
        ("gpt2", "float16", None),
        ("qwen3", "bfloat16", None),
        ("mixed", "bfloat16", "GGUF Q4_K_M"),
    ],
)
def test_a_file_of_floats_keeps_their_type_and_counts_as_unquantized(samples, name, dtype, quantization):
    spec = spec_of(samples / f"{name}.gguf")
    assert (spec.dtype, spec.quantization and spec.quantization.name) == (dtype, quantization)


def test_only_a_file_of_floats_can_be_quantized_at_load(make_llm, samples):
    wide = original(samples / "qwen3")
    assert 1e-2 < worst_of_prompts(make_llm(samples / "qwen3.gguf", dtype="float32", quantization="int8"), wide) < 2
    with pytest.raises(ConfigError, match="already quantized, as GGUF Q4_K_M"):
        make_llm(samples / "mixed.gguf", quantization="int8")


@pytest.mark.parametrize("kind", FORMATS, ids=lambda kind: kind.name)
def test_random_blocks_keep_their_values_and_their_size(kind):
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    content = np.random.default_rng(0).integers(256, size=(40, 512 // block_size * block_bytes), dtype=np.uint8)
    rows = blocks.unpack(kind, content.ravel(), 40)
    rows.check(FORMATS[kind], 40, 512)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.dequantize(content, kind))
    got = rows.dequantize(FORMATS[kind]) / (2 if "FP4" in kind.name else 1)
    is_finite = expected.isfinite() & got.isfinite()  # random bytes make some scales NaN
    assert is_finite.float().mean() > 0.8 and got[is_finite].equal(expected[is_finite])
    assert FORMATS[kind].bits_per_weight == pytest.approx(8 * block_bytes / block_size, rel=0.02)


def dequantized(samples, name, files):
    """Returns transformers' model with the weights that the gguf package reads from the files."""
    model = original(samples / name)
    stored = {}
    for file in files:
        stored |= {each.name: gguf.dequantize(each.data, each.tensor_type) for each in gguf.GGUFReader(file).tensors}
    is_llama = model.config.model_type == "llama"
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA if is_llama else gguf.MODEL_ARCH.QWEN3MOE, 2)
    for own_name, parameter in model.named_parameters():
        if "experts" in own_name:
            parts = own_name.rpartition(".")[2].split("_")[:-1]
            values = np.concatenate([stored[f"blk.0.ffn_{part}_exps.weight"] for part in parts], axis=1)
        else:
            values = stored[names.get_name(own_name, try_suffixes=[".weight"])]
        if is_llama and own_name.endswith(("q_proj.weight", "k_proj.weight")):
            heads = np.split(values, len(values) // model.config.head_dim)
            values = np.concatenate([half for head in heads for half in (head[::2], head[1::2])])
        assert np.corrcoef(values.ravel(), parameter.detach().ravel())[0, 1] > 0.9
        parameter.data = torch.tensor(values)
    return model


@pytest.fixture(scope="module")
def mixed(samples):
    """A file with every type that llama-quantize writes and we run, and two rarer ones; and its model."""
    return samples / "mixed.gguf", dequantized(samples, "mixed", [samples / "mixed.gguf"])


def test_each_matrix_keeps_its_type_and_equals_the_dequantizers(mixed):
    path, model = mixed
    weights = weights_of(path)
    formats = set()
    for name, expected in model.named_parameters():
        assert weights.peek(name).equal(expected), name
        if isinstance(weight := weights.take_as_stored(name, *expected.shape), QuantizedWeight):
            formats.add(weight.format.name)
            assert weight[5:27].dequantize().equal(expected[5:27]), name  # which begins and ends inside heads
    assert formats == {kind.name for kind in FORMATS} - {"NVFP4"}


def test_the_memory_of_rarer_types_is_stated(samples):
    (note,) = spec_of(samples / "mixed.gguf").quantization.notes
    assert "Q2_K and Q3_K tensors are loaded as bfloat16, and take 64" in note  # two matrices of 64 × 256
    assert spec_of(samples / SPLIT.format(1)).quantization.notes == ()


def test_nvfp4_experts_get_their_own_scales(samples):
    content = np.random.default_rng(0).integers(127, size=(4, 32, 4 * 36), dtype=np.uint8)
    scales = np.array([0.5, 0.25, 2, 4], np.float32)
    metadata, _ = gguf_files.read(samples / SPLIT.format(1))
    tensors = {f"blk.0.ffn_up_exps.{name}": scales for name in ("scale", "input_scale")}
    for part in (1, 2, 3):
        tensors |= gguf_files.read(samples / SPLIT.format(part))[1]
    tensors["blk.0.ffn_up_exps.weight"] = (content, Type.NVFP4)
    weights = weights_of(
        gguf_files.write(Path("nvfp4.gguf"), metadata | {"split.count": 0, "split.tensors.count": None}, tensors)
    )
    for expert, scale in enumerate(scales):
        expected = gguf.dequantize(content[expert], Type.NVFP4) * scale
        assert weights.peek(f"model.layers.0.mlp.experts.{expert}.up_proj.weight").equal(torch.from_numpy(expected))


@pytest.mark.parametrize("backend", ["reference", "native"])
def test_mixed_types_give_the_logits_of_their_dequantized_weights(make_llm, mixed, backend):
    assert worst_of_prompts(make_llm(mixed[0], backend=backend, dtype="float32"), mixed[1], lengths=[70]) < INT8_ERROR


def test_a_split_set_of_experts_is_served_by_any_of_its_parts(make_llm, samples):
    model = dequantized(samples, "experts", [samples / SPLIT.format(part) for part in (1, 2, 3)])
    assert worst_of_prompts(make_llm(samples / SPLIT.format(2), dtype="float32"), model, lengths=[70]) < INT8_ERROR
    weights = weights_of(samples / SPLIT.format(1))
    for expert, expected in enumerate(model.model.layers[0].mlp.experts.down_proj):
        assert weights.peek(f"model.layers.0.mlp.experts.{expert}.down_proj.weight").equal(expected)


@pytest.mark.slow
def test_two_ranks_share_a_quantized_file(make_llm, mixed):
    llm = make_llm(mixed[0], dtype="float32", tensor_parallel_size=2)
    assert worst_of_prompts(llm, mixed[1], lengths=[70]) < INT8_ERROR


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "phi3", "bloom"])
def test_a_peft_adapter_applies_as_to_the_original(make_llm, samples, name):
    adapted = save_adapter("adapter", original(samples / name), seed=1)
    llm = make_llm(samples / f"{name}.gguf", dtype="float32", max_model_len=128, adapters={"a": "./adapter"})
    (output,) = scored(llm, [random_prompt(30)], lora_request="a")
    assert worst_error(output, adapted) < 2e-3


def test_a_quantized_file_drafts_for_its_original(make_llm, samples):
    original(shutil.copytree(samples / "mixed", "target")).save_pretrained("target")
    settings = {"method": "draft", "model": str(samples / "mixed.gguf"), "adaptive": False}
    llm = make_llm("./target", speculative_config=settings)
    assert tokens(llm) == tokens(make_llm("./target"))
    assert llm.core.scheduler.load.accepted_tokens > 0
    with pytest.raises(ConfigError, match="another vocabulary"):
        make_llm(samples / "mistral.gguf", speculative_config=settings)
    with pytest.raises(ConfigError, match="is a GGUF, and an adapter or draft heads must be a folder"):
        make_llm("./target", speculative_config=settings | {"method": "eagle"})


def test_the_second_tier_serves_only_the_same_file(make_llm, samples):
    def cached_tokens(path):
        llm = make_llm(path, offload="shared_storage", kv_store={"path": "kv"})
        return llm.generate(random_prompt(70), GREEDY, use_tqdm=False)[0].num_cached_tokens

    other = changed(samples / "mixed.gguf", "other.gguf", tensors={"blk.0.attn_norm.weight": np.ones(256, np.float32)})
    assert [cached_tokens(path) for path in (samples / "mixed.gguf", samples / "mixed.gguf", other)] == [0, 64, 0]


def test_a_scale_that_is_nan_is_refused_by_name(make_llm, samples):
    content, kind = gguf_files.read(samples / "mixed.gguf")[1]["blk.1.ffn_down.weight"]
    content[5, :2] = 0xFF
    with pytest.raises(ConfigError, match=r"layers\.1\.mlp\.down_proj\.weight in .*nan\.gguf holds NaN"):
        make_llm(changed(samples / "mixed.gguf", "nan.gguf", tensors={"blk.1.ffn_down.weight": (content, kind)}))


def test_a_file_that_changes_during_loading_is_refused(samples):
    weights = weights_of(path := Path(shutil.copy(samples / "mixed.gguf", "model.gguf")))
    path.write_bytes(path.read_bytes()[:-64])
    with pytest.raises(ConfigError, match="changed while it was being read"):
        weights.peek("model.embed_tokens.weight")
