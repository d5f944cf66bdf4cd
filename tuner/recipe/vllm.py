"""`tune import`: a recipe from the config file or the command line of `vllm serve`."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tune.engine.config.keywords import AUTO_LORAS, speculative_from_vllm
from tune.engine.config.knobs import percent_of
from tune.engine.errors import ConfigError
from tune.tuner.recipe import files
from tune.tuner.recipe.document import Document
from tune.tuner.recipe.schema import Recipe
from tune.tuner.recipe.validation import validate
from tune.tuner.recipe.variables import escaped

Options = dict[str, Any]  # by flag, without its dashes; a value is text, a list or a mapping

_SHORT = {
    "ep": "enable-expert-parallel",
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "q": "quantization",
}
_SWITCH = re.compile(r"(no|enable|disable|enforce|trust|skip|use|allow|async)-.*|headless")
_SECRET = re.compile(r"api[-_]key")  # its value may begin with a dash
_SIZES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


def _count(text: Any) -> Any:
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([kmgKMG])", str(text))
    return str(int(float(match[1]) * _SIZES[match[2]])) if match else "auto" if text == "-1" else text


def _renamed(**names: str) -> Callable[[Any], Any]:
    return lambda text: names.get(str(text), text)


def _parsed(value: Any, opening: str = "[") -> Any:
    try:
        return (
            yaml.safe_load(value)
            if isinstance(value, str) and value.startswith(opening) and len(value) < 4096
            else value
        )
    except (yaml.YAMLError, RecursionError):
        return value


def _opposite(text: Any) -> Any:
    return "false" if str(text).lower() in _TRUE else "true" if str(text).lower() in _FALSE else text


def _adapters(given: Any) -> Any:
    """Each is NAME=PATH, or an object with a name and a path."""
    modules = [_parsed(each, "{") for each in (given if isinstance(given, list) else [given])]
    pairs = [
        (each.get("name"), each.get("path")) if isinstance(each, dict) else str(each).partition("=")[::2]
        for each in modules
    ]
    return {str(name): path for name, path in pairs}


_same = _renamed()
CARRIED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "model": ("model.name", _same),
    "revision": ("model.revision", _same),
    "dtype": ("model.dtype", _renamed(half="float16", float="float32")),
    "max-model-len": ("model.max_model_len", _count),
    "load-format": ("model.load_format", _renamed(safetensors="auto")),
    "chat-template": ("model.chat_template", _same),
    "trust-remote-code": ("model.trust_remote_code", _same),
    "device": ("device.type", _same),
    "enforce-eager": ("device.enforce_eager", _same),
    "device-ids": ("device.ids", _same),
    "VLLM_BATCH_INVARIANT": ("device.deterministic", _same),
    "async-scheduling": ("device.async_scheduling", _same),
    "tensor-parallel-size": ("parallel.tensor", _same),
    "pipeline-parallel-size": ("parallel.pipeline", _same),
    "data-parallel-size": ("parallel.data", _same),
    "enable-expert-parallel": ("parallel.expert", _same),
    "lora-modules": ("lora.adapters", _adapters),
    "enable-lora": ("lora.max_loras", lambda text: str(AUTO_LORAS) if str(text).lower() in _TRUE else "auto"),
    "max-loras": ("lora.max_loras", _same),
    "max-lora-rank": ("lora.max_lora_rank", _same),
    "api-server-count": ("server.api_servers", _same),
    "gpu-memory-utilization": ("cache.memory", percent_of),
    "kv-cache-memory-bytes": ("cache.memory", _count),
    "block-size": ("cache.block_size", _same),
    "enable-prefix-caching": ("cache.prefix_caching", _same),
    "scheduling-policy": ("scheduler.policy", _same),
    "max-num-seqs": ("scheduler.max_num_seqs", _same),
    "max-num-batched-tokens": ("scheduler.max_num_batched_tokens", _count),
    "long-prefill-token-threshold": ("scheduler.long_prefill_token_threshold", _same),
    "speculative-config": ("speculative", lambda value: speculative_from_vllm(_parsed(value, "{"))),
    "host": ("server.host", _same),
    "port": ("server.port", _same),
    "served-model-name": ("server.served_model_name", _same),
    "ssl-certfile": ("server.ssl_certfile", _same),
    "ssl-keyfile": ("server.ssl_keyfile", _same),
    "allowed-origins": ("server.allowed_origins", _parsed),
    "disable-uvicorn-access-log": ("logs.requests", _opposite),
    "VLLM_CPU_KVCACHE_SPACE": ("cache.memory", lambda gib: f"{gib}GiB"),
}
# A key needs its certificate, and a size beats a share or a default.
_LAST = ("ssl-keyfile", "kv-cache-memory-bytes", "max-loras")
# Values that ask for what tune does anyway.
_NEEDLESS = {
    **dict.fromkeys(("enable-chunked-prefill", "enable-auto-tool-choice", "disable-log-requests"), _TRUE),
    **dict.fromkeys(("kv-cache-dtype", "tokenizer-mode", "generation-config"), ("auto",)),
    "quantization": ("none",),
    "distributed-executor-backend": ("mp", "uni"),
}
_REASONS = {
    "api-key|VLLM_API_KEY": "set TUNE_API_KEY instead",
    "hf-token|HF_TOKEN": "set HF_TOKEN in the environment",
    "distributed-executor-backend|data-parallel-.*|nnodes|node-rank|master-(addr|port)|headless": "see `cluster`",
    "kv-transfer-config|kv-offloading-.*|swap-space": "see `disaggregation` and cache.offload",
    "speculative-.*": "give --speculative-config as one JSON object",
    "quantization": "tune quantizes a 16-bit model at load, with model.quantization=int8",
    "(tool-call|reasoning)-parser": "tune takes the format from the chat template",
    "compilation-config|O[0-9]?": "tune records CUDA graphs by itself, and device.compile=true adds torch.compile",
    "seed": "give each request its own seed",
    "[A-Z0-9_]+": "it is an environment variable",
}


@dataclass
class Imported:
    recipe: Recipe
    left_behind: list[str] = field(default_factory=list)  # without the values, which may be secret
    notes: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        comments = [f"# Not carried over: {line}\n" for line in self.left_behind]
        return "".join(comments) + files.dump(self.recipe)


def import_recipe(words: Sequence[str], model: str | None) -> Imported:
    """`words` are a file's name or a command line. `model` beats any that they name."""
    if len(words) == 1 and " " in words[0].strip() and not os.path.isfile(words[0]):
        try:
            words = shlex.split(words[0].replace("\\\n", " "))
        except ValueError as error:
            raise ConfigError(f"cannot read the command line: {error}") from None
    options = _read_file(words[0]) if len(words) == 1 else _read_command(words)
    if isinstance(config := options.pop("config", None), str):
        options = _read_file(config) | options
    options |= {"model": model} if model else {}
    if not isinstance(options.get("model"), str):
        raise ConfigError("no model is named; give one with --model")
    return _convert(options)


def _convert(options: Options) -> Imported:
    settings: dict[str, Any] = {"name": files.name_from(Path(options["model"]).name), "model.name": options["model"]}
    imported = Imported(_recipe(settings))
    for flag in sorted(options, key=lambda flag: flag in _LAST):
        value, shown = options[flag], ascii(flag)[1:-1][:80] if flag.isupper() else f"--{ascii(flag)[1:-1]:.80}"
        if flag in CARRIED:
            knob, convert = CARRIED[flag]
            try:
                usable, faults = _usable_part(settings, knob, convert(value))
            except ConfigError as error:
                usable, faults = None, [str(error)]
            if usable is not None:
                settings[knob] = usable
                imported.recipe = _recipe(settings)
            imported.left_behind += [f"{shown}: {fault}" for fault in faults]
        elif str(value).lower() not in _NEEDLESS.get(flag, ()):
            reasons = (reason for pattern, reason in _REASONS.items() if re.fullmatch(pattern, flag))
            imported.left_behind.append(f"{shown}: {next(reasons, 'tune has no such setting')}")
    if "host" not in options:
        imported.notes.append("vLLM listens on all addresses, and tune on 127.0.0.1 unless server.host says otherwise.")
    if imported.recipe.cache.memory.endswith("%") and not imported.recipe.device.names_gpu:
        imported.notes.append("On a CPU, cache.memory is the cache's share of the memory that the weights leave.")
    return imported


def _usable_part(settings: dict[str, Any], knob: str, value: Any) -> tuple[Any, list[str]]:
    """Returns what the knob can take of a value, or None, and what is wrong with the rest.

    Of a mapping, each entry counts by itself. One may need another first, so those that fail get a second try.
    """
    if not (fault := _fault(settings | {knob: value})):
        return value, []
    if not isinstance(value, dict):
        return None, [fault]
    kept = {key: value[key] for key in ("method", "model") if key in value} if knob == "speculative" else {}
    if fault := _fault(settings | {knob: kept}):
        return None, [fault]
    faults: dict[str, str] = {}
    for key in [*value, *value]:
        if fault := _fault(settings | {knob: kept | {key: value[key]}}):
            faults[key] = fault
        else:
            kept[key] = value[key]
    return kept or None, [fault for key, fault in faults.items() if key not in kept]


def _fault(settings: dict[str, Any]) -> str | None:
    try:
        _recipe(settings)
    except ConfigError as error:
        return str(error).splitlines()[0].removeprefix("vllm: ")
    return None


def _recipe(settings: dict[str, Any]) -> Recipe:
    document = Document()
    for knob, value in settings.items():
        document.set(tuple(knob.split(".")), escaped(value), "vllm")
    return validate(document, {})


def _read_file(name: str) -> Options:
    document = Document()
    document.read(files.read_bytes(Path(name)), name, expected="vLLM's settings, such as `max-num-seqs: 64`")
    if isinstance(document.data.get("model"), dict):
        raise ConfigError(f"{document.place(('model',))}: this is a recipe already")
    options: Options = {}
    for key, value in document.data.items():
        if value is not None:
            _put(options, key, value)
    return options


def _read_command(words: Sequence[str]) -> Options:
    start = next((i for i, word in enumerate(words) if re.fullmatch(r"(.*/)?vllm(\.entrypoints\..*)?", word)), None)
    if start is None or not ("." in Path(words[start]).name or words[start + 1 : start + 2] == ["serve"]):
        raise ConfigError("expected a YAML file, or `-- vllm serve MODEL --flags`")
    options: Options = dict(word.split("=", 1) for word in words[:start] if re.match(r"[A-Z][A-Z0-9_]*=", word))
    groups: list[list[str]] = [["model"]]  # each a flag and its values
    for word in words[start + 1 + ("." not in Path(words[start]).name) :]:
        if re.match(r"--?[A-Za-z]", word) and not (len(groups[-1]) == 1 and _SECRET.fullmatch(groups[-1][0])):
            groups.append(word.lstrip("-").split("=", 1))
        elif word.strip():  # a pasted line break leaves a blank
            groups[-1].append(word)
    for flag, *values in groups:
        is_switch = _SWITCH.fullmatch(flag.replace("_", "-"))
        if (is_switch and values and values[-1].lower() not in (*_TRUE, *_FALSE)) or (
            len(values) == 2 and flag.replace("_", "-") in CARRIED.keys() - {"served-model-name", "lora-modules"}
        ):
            options["model"] = values.pop()
        if values or flag != "model":
            _put(options, flag, values[0] if len(values) == 1 else values or "true")
    return options


def _put(options: Options, flag: str, value: Any) -> None:
    flag = _SHORT.get(flag, flag.replace("_", "-"))
    options[flag.removeprefix("no-")] = _opposite(value) if flag.startswith("no-") else value
