"""Has other people's tools write the checkpoints in this folder, from a tiny random Llama.

Beside each checkpoint, `expected.safetensors` holds what an independent dequantizer makes of it: each matrix times
some random vectors, which is far smaller than the matrix, and transformers' logits with those matrices.

The tools are not dependencies, so this runs in an environment of its own, without tune:

    pip install auto-round==0.16.1 nvidia-modelopt==0.49.0 gptqmodel==7.7.0
    pip install --no-deps autoawq==0.2.9 compressed-tensors==0.13.0 loguru
    GPTQMODEL_CPU_WORKERS=2 python make.py [NAME ...]

compressed-tensors 0.13 is there because later versions no longer write `weight_g_idx`.
"""

import copy
import functools
import importlib.util
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

VOCAB_SIZE = 64
PROMPT = list(range(2, 60, 3))
KEPT_FILES = ("config.json", "hf_quant_config.json", "model.safetensors")


def probes(inputs):
    return torch.randn(inputs, 1, generator=torch.Generator().manual_seed(inputs), dtype=torch.float64)


def save_original(folder, tied):
    from tokenizers import Tokenizer, models

    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=1,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        tie_word_embeddings=tied,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).half().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(index): index for index in range(VOCAB_SIZE)}, unk_token="0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2", pad_token="0").save_pretrained(folder)


def modules_with(part, tensors):
    """Returns the tensors of each module that has some part."""
    modules = [name.removesuffix(f".{part}") for name in tensors if name.endswith(f".{part}")]
    return {
        module: {name.rpartition(".")[2]: each for name, each in tensors.items() if name.startswith(f"{module}.")}
        for module in modules
    }


def by_auto_round(original, folder, format, **settings):
    from auto_round import AutoRound

    plain_rounding = {"iters": 0, "disable_opt_rtn": True, "disable_model_free": True}
    AutoRound(str(original), device_map="cpu", **plain_rounding, **settings).quantize_and_save(
        str(folder), format=format
    )
    written = next(folder.rglob("config.json")).parent
    modules = modules_with("qweight", load_file(written / "model.safetensors"))
    if "awq" in format:
        return written, {name: by_autoawq(each, settings["group_size"]) for name, each in modules.items()}
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    less_one = "gptq" in (written / "config.json").read_text()
    matrices = {}
    for name, parts in modules.items():
        outputs = parts["scales"].shape[1]
        bits = 32 * parts["qzeros"].shape[1] // outputs
        inputs = 32 * len(parts["qweight"]) // bits
        kind = (qlinear_torch_zp if less_one else qlinear_torch).QuantLinear
        layer = kind(bits, settings["group_size"], inputs, outputs, bias=False)
        layer.load_state_dict({part: each for part, each in parts.items() if part != "bias"})
        matrices[name] = layer.float()(torch.eye(inputs)).T
    return written, matrices


def by_autoawq(parts, group_size):
    """The package no longer imports with today's transformers, but its dequantizer's file does."""
    file = Path(importlib.util.find_spec("awq").origin).parent / "utils" / "packing_utils.py"
    spec = importlib.util.spec_from_file_location("packing_utils", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.dequantize_gemm(parts["qweight"], parts["qzeros"], parts["scales"].float(), 4, group_size).T


def by_gptqmodel(original, folder, **settings):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, act_group_aware=False, **settings)
    model = GPTQModel.load(str(original), config)
    texts = torch.randint(3, VOCAB_SIZE, (8, 64), generator=torch.Generator().manual_seed(0))
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in texts.tolist()])
    model.save(str(folder))
    loaded = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu").model
    layers = {name: layer for name, layer in loaded.named_modules() if hasattr(layer, "qweight")}
    stored = load_file(folder / "model.safetensors")
    for name, layer in layers.items():
        layer.scales = stored[f"{name}.scales"].float()  # or the product would be rounded
    return folder, {name: layer.dequantize_weight().T for name, layer in layers.items()}


def by_modelopt(original, folder, preset, others=None):
    """`others` has presets for some modules, by patterns."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    config = copy.deepcopy(getattr(mtq, preset))
    config["algorithm"] = "max"
    config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    for pattern, other in (others or {}).items():
        for entry in getattr(mtq, other)["quant_cfg"]:
            if entry["quantizer_name"] in ("*weight_quantizer", "*input_quantizer"):
                config["quant_cfg"].append({**entry, "quantizer_name": pattern + entry["quantizer_name"]})
    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    mtq.quantize(model, config, lambda model: model(torch.tensor([PROMPT])))
    export_hf_checkpoint(model, export_dir=folder)
    modules = modules_with("weight_scale", load_file(folder / "model.safetensors"))
    return folder, {name: modelopt_dequantized(parts) for name, parts in modules.items()}


def modelopt_dequantized(parts):
    from modelopt.torch.quantization import qtensor

    codes = parts["weight"]
    scale = parts["weight_scale"]
    if codes.dtype == torch.uint8:
        shape = torch.Size((len(codes), 2 * codes.shape[1]))
        if "weight_scale_2" in parts:
            weight = qtensor.NVFP4QTensor(shape, torch.float32, codes)
            return weight.dequantize(scale=scale, double_scale=parts["weight_scale_2"], block_sizes={-1: 16})
        return qtensor.MXFP4QTensor(shape, torch.float32, codes).dequantize(scale=scale, block_sizes={-1: 32})
    if scale.dtype == torch.uint8:
        return qtensor.MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    kind = qtensor.INT8QTensor if codes.dtype == torch.int8 else qtensor.FP8QTensor
    return kind(codes.shape, torch.float32, codes).dequantize(scale=scale.reshape(-1, 1))


def by_early_compressed_tensors(original, folder):
    """The order of the inputs is random, where llm-compressor would take it from their activations."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    weights = {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        order = torch.randperm(layer.in_features)
        grouped = layer.weight.data[:, order].unflatten(1, (-1, 32))
        scales, zero_points = calculate_qparams(grouped.amin(2), grouped.amax(2), layer.quantization_scheme.weights)
        layer.weight_scale.data = scales
        layer.weight_zero_point.data = zero_points
        layer.weight_g_idx.data = (order.argsort() // 32).int()
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format="pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return folder, {name: layer.weight.data for name, layer in layers.items()}


MIXED_BITS = {"q_proj": {"bits": 8}, "k_proj": {"bits": 2}, "v_proj": {"bits": 16}, "up_proj": {"bits": 3}}
DYNAMIC = {r"-:.*\.k_proj": {}, r"+:.*\.q_proj": {"bits": 8, "group_size": -1}, r".*\.up_proj": {"bits": 2}}
MIXED_PRESETS = {
    "*q_proj": "FP8_DEFAULT_CFG",
    "*k_proj": "FP8_DEFAULT_CFG",
    "*v_proj": "FP8_DEFAULT_CFG",
    "*o_proj": "MXFP8_DEFAULT_CFG",
    "*down_proj": "MXFP4_DEFAULT_CFG",
}
partial = functools.partial
WRITERS = {
    "awq": partial(by_auto_round, format="auto_awq", group_size=32, sym=False),
    "auto_round_gptq": partial(by_auto_round, format="auto_round", group_size=32, quant_lm_head=True),
    "auto_round_awq": partial(by_auto_round, format="auto_round:auto_awq", group_size=32, sym=False),
    "auto_round_mixed": partial(by_auto_round, format="auto_round", group_size=32, sym=False, layer_config=MIXED_BITS),
    "gptq": partial(by_gptqmodel, bits=4, group_size=32, desc_act=False),
    "gptq_act_order": partial(by_gptqmodel, bits=4, group_size=64, desc_act=True, sym=False, dynamic=DYNAMIC),
    "gptq_3_bits": partial(by_gptqmodel, bits=3, group_size=32, desc_act=True, sym=False),
    "gptq_v2": partial(by_gptqmodel, bits=4, group_size=-1, desc_act=False, sym=False, format="gptq_v2"),
    "modelopt_fp8": partial(by_modelopt, preset="FP8_DEFAULT_CFG"),
    "modelopt_nvfp4": partial(by_modelopt, preset="NVFP4_DEFAULT_CFG"),
    "modelopt_mixed": partial(by_modelopt, preset="W4A16_NVFP4_CFG", others=MIXED_PRESETS),
    "compressed_act_order": by_early_compressed_tensors,
}


def make(name, scratch):
    original = scratch / "original"
    save_original(original, tied=name != "auto_round_gptq")
    written, matrices = WRITERS[name](original, scratch / "written")
    model = transformers.AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    stored = load_file(written / "model.safetensors")
    for weight_name, parameter in model.named_parameters():
        module = weight_name.removesuffix(".weight")
        parameter.data = (matrices[module] if module in matrices else stored[weight_name]).detach().float()
    expected = {module: (each.double() @ probes(each.shape[1])).float() for module, each in matrices.items()}
    expected["logits"] = model(torch.tensor([PROMPT])).logits[0, -1]
    folder = Path(__file__).parent / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for file in KEPT_FILES:
        if (written / file).is_file():
            shutil.copyfile(written / file, folder / file)
    save_file({key: each.detach().contiguous() for key, each in expected.items()}, folder / "expected.safetensors")


if __name__ == "__main__":
    for each_name in sys.argv[1:] or WRITERS:
        with tempfile.TemporaryDirectory() as scratch_folder:
            make(each_name, Path(scratch_folder))
