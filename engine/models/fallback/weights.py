"""Makes transformers' modules for a model, with a checkpoint's weights or random ones."""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.initialization import no_init_weights
from transformers.utils import logging

from tune.engine.errors import ConfigError
from tune.engine.models.loading import checkpoints, tensor_files
from tune.engine.models.loading.random_weights import RandomWeights
from tune.engine.models.loading.weights import is_finite
from tune.engine.models.spec.fallback import FallbackSpec
from tune.engine.models.tracing.modules import ATTENTION, class_and_config
from tune.kernels.interface import Ops


def load(spec: FallbackSpec, folder: Path, ops: Ops) -> Any:
    """We read the files, and transformers renames, joins and ties their tensors. It would make up missing ones."""
    model_class, config = class_and_config(spec.source)
    stored = {name: each for file in checkpoints.at(folder).weight_files() for name, each in _tensors_in(file).items()}
    stored_dtypes = {name: tensor.dtype for name, tensor in stored.items()}
    try:
        with _quietly():
            model, found = model_class.from_pretrained(
                None,
                config=config,
                state_dict=stored,
                dtype=ops.dtype,
                attn_implementation=ATTENTION,
                ignore_mismatched_sizes=True,  # so that it lists them
                output_loading_info=True,
            )
    except (RuntimeError, ValueError) as error:
        raise ConfigError(f"transformers cannot load the checkpoint in {folder}: {error!s:.500}") from error
    if missing := found["missing_keys"]:
        raise ConfigError(f"the checkpoint in {folder} lacks the weight {_some_of(missing)}")
    for name, shape, expected in sorted(found["mismatched_keys"]):
        raise ConfigError(f"the weight {name} has shape {tuple(shape)}, but config.json implies {tuple(expected)}")
    if unused := found["unexpected_keys"]:
        raise ConfigError(f"the checkpoint in {folder} has weights that the model does not use: {_some_of(unused)}")
    for name, dtype in stored_dtypes.items():
        if name.endswith("weight") and not (dtype.is_floating_point and dtype.itemsize > 1):
            raise ConfigError(f"the weight {name} is {dtype}; only floats of 16 bits or more can be loaded")
    del stored
    for name, parameter in model.named_parameters():
        if not is_finite(parameter.data):
            raise ConfigError(
                f"the weight {name} in {folder} holds NaN or infinity; copy it again, or use another checkpoint"
            )
    if ops.device.place.type == "cpu":  # a tensor may still be a view of its file, which someone could overwrite
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            tensor.data = tensor.data.clone()
    return model.to(ops.device.place).eval().requires_grad_(False)


def random(spec: FallbackSpec, ops: Ops) -> Any:
    model_class, config = class_and_config(spec.source)
    with no_init_weights():
        model = model_class._from_config(config, dtype=ops.dtype, attn_implementation=ATTENTION)
    model.tie_weights()
    model.to(ops.device.place).eval().requires_grad_(False)
    source = RandomWeights(ops.dtype, ops.device.place)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1:
            parameter.copy_(source.take(name, *parameter.shape))
        else:
            parameter.copy_(torch.tensor(0.0 if name.endswith("bias") else 1.0))
    return model


def _tensors_in(file: Path) -> dict[str, Tensor]:
    """Our readers refuse a damaged file. They map it anew for each tensor, which is too often when all are held."""
    readers = tensor_files.readers([file])
    return load_file(file) if file.suffix == ".safetensors" else {name: read() for name, read in readers.items()}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Holds back transformers' progress bar, and its report on what we refuse in our own words."""
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _some_of(names: Collection[str]) -> str:
    return ", ".join(sorted(names)[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
