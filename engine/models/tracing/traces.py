"""Gives the spec of a model that runs through transformers, without loading torch into a process that has none.

API servers, cores and plans need the spec too. They have a child process trace the model, which takes some seconds,
so the trace is kept on disk.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import re
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from tune.engine.config.model import ModelConfig
from tune.engine.errors import ConfigError, EngineError
from tune.engine.models.spec.fallback import FallbackSpec, ModelSource, Trace
from tune.engine.models.spec.hf_config import HfConfig

_TRACER = "tune.engine.models.tracing.tracer"
_TIMEOUT_S = 600
_GENERATING_CLASS = re.compile("CausalLM|LMHead|ConditionalGeneration")
_ROPE_KEY = re.compile("^rope_|^partial_rotary_factor$")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config", "hf_quant_config", "quantization")


def fallback_spec(config: Mapping[str, Any], settings: ModelConfig, folder: Path | None, reason: str) -> FallbackSpec:
    """Returns the spec for a config.json, or raises with a clause that says why the model cannot run this way."""
    values = HfConfig(config)
    _check_config(values, settings)
    code = f"transformers {importlib.metadata.version('transformers')}"
    code_folder = _code_folder(values, settings, folder)
    if code_folder:
        code += f" and the model's own code {_digest(code_folder.glob('*.py')):.12}"
    source = ModelSource(config_json=json.dumps(config), code=code, code_folder=str(code_folder or "") or None)
    found = _answer(source)
    if isinstance(found, str):
        raise ConfigError(found)
    return FallbackSpec.of(found, source, dtype=values.dtype, reason=reason)


def _code_folder(config: HfConfig, settings: ModelConfig, folder: Path | None) -> Path | None:
    """Returns the folder whose code runs the model. As in transformers, trusted code goes before the library's."""
    has_code = {"AutoConfig", "AutoModelForCausalLM"} <= config.section("auto_map").values.keys()
    return folder if has_code and settings.trust_remote_code else None


def _check_config(config: HfConfig, settings: ModelConfig) -> None:
    """Refuses what can be seen without a trace."""
    if not config.get("model_type"):
        raise ConfigError("its config names no model_type")
    for kind in config.items("architectures")[:1]:
        if not _GENERATING_CLASS.search(str(kind)):
            raise ConfigError(f"only causal language models can, and it is a {kind!s:.80}")
    if config.get("is_encoder_decoder"):
        raise ConfigError("it is an encoder-decoder")
    if any(each.get(key) for each in (config, config.section("text_config")) for key in _QUANTIZATION_KEYS):
        raise ConfigError("it is quantized")
    if settings.quantization != "none":
        raise ConfigError("model.quantization needs a native family; remove it")
    # Each of transformers' configs has its own rules for the two spellings of a rope.
    of_text = HfConfig(settings.overrides).section("text_config").values
    if keys := set(filter(_ROPE_KEY.search, [*settings.overrides, *of_text])):
        raise ConfigError(f"model.overrides.{min(keys)} does not apply there; change a copy of its config.json")


@functools.cache
def _answer(source: ModelSource) -> Trace | str:
    """A refusal is not kept on disk, since installing a package may mend it."""
    if "torch" in sys.modules:
        from tune.engine.models.tracing import tracer

        return tracer.answer(source)
    from huggingface_hub import constants

    asked = msgspec.json.encode(source)
    key = hashlib.sha256(asked + _digest(Path(__file__).parent.glob("*.py")).encode()).hexdigest()
    file = Path(constants.HF_ASSETS_CACHE, "tune", "traces", f"{key}.json")
    with contextlib.suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(file.read_bytes(), type=Trace)
    found = _ask_a_child(asked)
    if isinstance(found, Trace):
        with contextlib.suppress(OSError):  # a file that is cut short does not decode, and is written again
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(msgspec.json.encode(found))
    return found


def _ask_a_child(source: bytes) -> Trace | str:
    command = [sys.executable, "-P", "-m", _TRACER]  # -P keeps the current folder's files from being imported
    try:
        child = subprocess.run(command, input=source, capture_output=True, timeout=_TIMEOUT_S, check=False)
        found: Trace | str = msgspec.json.decode(child.stdout, type=Trace | str)
    except subprocess.TimeoutExpired:
        return f"a trial run without weights took more than {_TIMEOUT_S} s"
    except msgspec.DecodeError:
        said = child.stderr.decode(errors="replace").strip()[-500:]
        raise EngineError(f"the process that traces the model ended with code {child.returncode}: {said}") from None
    return found


def _digest(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in sorted(files))).hexdigest()
