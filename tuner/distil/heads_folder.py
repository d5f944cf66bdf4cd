"""Writes trained heads to a folder, and checks beforehand that doing so would destroy nothing."""

import json
import os
from pathlib import Path

import torch
from safetensors.torch import save

from tune.engine.errors import ConfigError, EngineError
from tune.engine.models.drafts.files import HEAD_FILES, HEADS_VERSION, HEADS_VERSION_KEY
from tune.engine.models.loading import checkpoint_files
from tune.tuner.distil.student import Student
from tune.tuner.storage import saving


def check(out: Path, force: bool) -> None:
    """Raises ConfigError unless heads can be written to `out`. Even --force overwrites only heads, never a model."""
    is_empty_folder = out.is_dir() and not any(out.iterdir())
    if os.path.lexists(out) and not is_empty_folder:
        if not _holds_trained_heads(out):
            raise ConfigError(f"{out} exists, and holds no heads that tune trained; give --out another folder")
        if not force:
            raise ConfigError(f"{out} already holds heads; add --force to replace them")
    if not os.access(out if out.is_dir() else out.parent, os.W_OK):
        raise ConfigError(f"cannot write {out}; give --out a folder that you can write to")


def write(student: Student, out: Path, prompts_file: Path) -> None:
    """Writes the heads in bfloat16. Nobody can read them who cannot read the prompts that they were trained on."""
    config, tensors = student.checkpoint()
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise EngineError("the training diverged, so nothing was written; try another --seed")
    stored = {
        name: tensor.detach().to("cpu", torch.bfloat16 if tensor.is_floating_point() else tensor.dtype).contiguous()
        for name, tensor in tensors.items()
    }
    config_json = json.dumps(config | {HEADS_VERSION_KEY: HEADS_VERSION}, indent=2).encode()
    files = [(HEAD_FILES[0], save(stored, {"format": "pt"})), ("config.json", config_json)]
    # On a full disk it is the weights that fail. Writing them first keeps earlier heads whole. But a new folder gets
    # its config first, which marks it as one that --force may overwrite.
    if not (out / "config.json").exists():
        files.reverse()
    try:
        for name, content in files:
            saving.save(out / name, content, may_lose=lambda _: True, sources=[prompts_file])
    except OSError as error:
        raise EngineError(f"cannot write {out}: {error.strerror}") from error


def _holds_trained_heads(folder: Path) -> bool:
    config = folder / "config.json"
    return config.is_file() and HEADS_VERSION_KEY in checkpoint_files.read_json(config)
