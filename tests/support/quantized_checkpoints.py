"""Tiny quantized checkpoints, written and dequantized by compressed-tensors and by transformers' FP8 quantizer."""

import json
import types

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn

from support.families import GENERATORS, save_family, scored
from support.models import random_prompt
from tune.engine.models import families
from tune.engine.models.loading import checkpoint_files
from tune.engine.models.loading.weights import StoredWeights
from tune.engine.models.spec.tensor_names import slices_of
from tune.kernels.quantized.weight import QuantizedWeight

_PROMPT = random_prompt(30)
SIZES = {"hidden_size": 96, "intermediate_size": 288, "num_hidden_layers": 2}
# The families that have other matrices than a Llama with experts, or other names for them.
UNLIKE_LLAMA = [
    name
    for name in GENERATORS
    if name.startswith(
        (
            "qwen3_vl",
            "qwen3_5",
            "qwen3_next",
            "gemma4",
            "gpt_oss",
            "deepseek",
            "glm",
            "minimax",
            "mamba",
            "jamba",
            "nemotron",
            "granitemoe",
            "granite 4",
            "lfm2",
            "ministral",
        )
    )
]


def tensors_in(folder):
    return {name: each for file in folder.glob("model*.safetensors") for name, each in load_file(file).items()}


def replace_tensors(folder, tensors):
    tensors = {name: each.detach().clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def edit_tensors(folder, changes):
    """None removes a tensor, and a function changes it."""
    tensors = tensors_in(folder)
    for name, change in changes.items():
        tensors[name] = change(tensors[name]) if callable(change) else change
    replace_tensors(folder, {name: each for name, each in tensors.items() if each is not None})


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(checkpoint_files.read_json(file) | changes))


def edit_quantization(folder, **changes):
    settings = checkpoint_files.read_json(folder / "config.json")["quantization_config"]
    edit_config(folder, quantization_config=settings | changes)


def open_weights(folder):
    """Returns a checkpoint's spec and its weights."""
    spec = families.read(checkpoint_files.read_config(folder))
    return spec, StoredWeights.of_model(folder, spec)


def assert_same_weights(folder, expected, rtol=0.0):
    """Compares with dequantized tensors that have the checkpoint's names. Returns the quantized weights' formats."""
    spec, weights = open_weights(folder)
    formats = {}
    for stored_name, tensor in expected.items():
        for name, part in slices_of(stored_name, spec).items():
            own = part.of(tensor).float()
            torch.testing.assert_close(weights.peek(name).float(), own, rtol=rtol, atol=0, msg=name)
            weight = weights.take_as_stored(name, *own.shape)
            if own.dim() == 2:
                formats[name] = weight.format if isinstance(weight, QuantizedWeight) else None
    weights.finish(())
    return formats


def transformers_model(folder, tensors):
    """Returns transformers' model for a checkpoint's config, with dequantized tensors."""
    wide = folder.with_name(f"{folder.name}-dequantized")
    wide.mkdir()
    config = checkpoint_files.read_json(folder / "config.json")
    del config["quantization_config"]
    (wide / "config.json").write_text(json.dumps(config))
    replace_tensors(wide, tensors)
    kind = transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    return kind.from_pretrained(wide, dtype=torch.float32, attn_implementation="eager")


def group(preset, *targets, **weights):
    """Returns a config group of compressed-tensors: one of its presets, with changes to the weights' settings."""
    from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, list(targets or ["Linear"]))
    scheme.weights = QuantizationArgs(**dict(scheme.weights) | weights)
    return scheme


def save_compressed(folder, groups, ignore=("lm_head",), family="mistral", dtype=torch.float32, **changes):
    """Returns the dequantized tensors."""
    save_family(folder, family, **changes)
    return compress(folder, groups, ignore, dtype)


def compress(folder, groups, ignore, dtype):
    """Quantizes a checkpoint in place, and returns its dequantized tensors. The library picks the modules."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    tensors = {name: each.to(dtype) for name, each in tensors_in(folder).items()}
    tree = _modules_of(tensors)
    config = QuantizationConfig(
        config_groups={f"group_{i}": each for i, each in enumerate(groups)}, ignore=list(ignore)
    )
    apply_quantization_config(tree, config, show_progress=False)
    layers = {name: layer for name, layer in tree.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        _calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    compressor.update_config(folder)
    edit_config(folder, dtype=str(dtype).removeprefix("torch."))
    kept = {name: each for name, each in tensors.items() if name.removesuffix(".weight") not in layers}
    replace_tensors(folder, kept | tree.state_dict())
    return tensors | {f"{name}.weight": _dequantized(layer) for name, layer in layers.items()}


def _modules_of(tensors):
    """Returns modules with the checkpoint's names. As in llm-compressor, each expert's projection is a Linear."""
    tree = nn.Module()
    for name, tensor in tensors.items():
        if tensor.dim() != 2 or not name.endswith(".weight"):
            continue
        *path, last, _ = name.split(".")
        parent = tree
        for step in path:
            if not hasattr(parent, step):
                parent.add_module(step, nn.Module())
            parent = getattr(parent, step)
        layer = nn.Embedding(*tensor.shape) if "embed" in last else nn.Linear(*reversed(tensor.shape), bias=False)
        layer.weight.data = tensor
        parent.add_module(last, layer)
    return tree


def _calibrate(layer):
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    settings = layer.quantization_scheme.weights
    weight = layer.weight.data
    sharing = {"tensor": weight.shape, "channel": (1, weight.shape[1]), "block": settings.block_structure}
    rows, inputs = sharing.get(settings.strategy) or (1, settings.group_size)
    blocks = nn.functional.pad(weight, (0, -weight.shape[1] % inputs, 0, -len(weight) % rows))
    blocks = blocks.unflatten(1, (-1, inputs)).unflatten(0, (-1, rows))
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = layer.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
    scales, zero_points = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), settings, global_scale)
    layer.weight_scale.data = scales.reshape(layer.weight_scale.shape).to(weight.dtype)
    layer.weight_zero_point.data = zero_points.reshape(layer.weight_scale.shape)


def _dequantized(layer):
    """The library multiplies in the scales' type, and NVFP4 in bfloat16, so it is given float32."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    scheme = layer.quantization_scheme
    parts = layer.state_dict()
    if parts["weight_scale"].is_floating_point():
        parts["weight_scale"] = parts["weight_scale"].float()
    if "weight_global_scale" not in parts:
        return BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"].float()
    packed = parts["weight_packed"]
    levels = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    return dequantize(levels, parts["weight_scale"], args=scheme.weights, global_scale=parts["weight_global_scale"])


def save_fp8(folder, family="mistral", stacked=False, settings=None, **changes):
    """Returns the dequantized tensors. `stacked` keeps the experts as transformers holds them in memory."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model = save_family(folder, family, **changes)
    tensors = model.state_dict() if stacked else tensors_in(folder)
    config = transformers.FineGrainedFP8Config(**{"weight_block_size": (32, 32)} | (settings or {}))
    quantizer = types.SimpleNamespace(quantization_config=config)
    stored = dict(tensors)
    for name in [name for name in tensors if name.endswith(("_proj.weight", "_proj"))]:
        stored |= (parts := Fp8Quantize(quantizer).convert({name: tensors[name]}))
        tensors[name] = Fp8Dequantize(quantizer)._dequantize_one(*parts.values(), output_dtype=torch.float32)
    replace_tensors(folder, stored)
    edit_config(folder, quantization_config=config.to_dict())
    return tensors


def prompt_logprobs(llm):
    """Returns the log-probability of each of a prompt's tokens.

    Where activations are rounded, a few tokens choose other experts. So tests compare these by the median error.
    """
    (output,) = scored(llm, [_PROMPT], new_tokens=1)
    return torch.tensor(
        [found[token].logprob for found, token in zip(output.prompt_logprobs[1:], _PROMPT[1:], strict=True)]
    )


def median_error(llm, model):
    """Compares `prompt_logprobs` with those of transformers' model."""
    with torch.no_grad():
        wanted = model(torch.tensor([_PROMPT])).logits[0, :-1].log_softmax(1)[range(len(_PROMPT) - 1), _PROMPT[1:]]
    return float((prompt_logprobs(llm) - wanted).abs().median())


def relative_error(got, expected):
    return float((got - expected.detach()).norm() / expected.detach().norm())
