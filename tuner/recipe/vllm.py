"""Converts the config file or the command line of `vllm serve` to a recipe."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from tune.engine.config.keywords import AUTO_LORAS, STORED_QUANTIZATIONS, speculative_from_vllm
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
# Flags that take no value, or only true or false.
_SWITCH = re.compile(r"(no|enable|disable|enforce|trust|skip|use|allow|async)-.*|headless")
_SECRET = re.compile(r"api[-_]key")  # its value may begin with a dash
_LIST_FLAGS = {"served-model-name", "lora-modules"}  # those of CARRIED that take several values
_SIZES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")
_MAX_JSON_CHARACTERS = 4096


def _count(text: Any) -> Any:
    """Reads vLLM's short numbers, in which 8k is 8000, 8K is 8192, and -1 is auto."""
    if match := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?)([kmgKMG])", str(text)):
        return str(int(float(match[1]) * _SIZES[match[2]]))
    return "auto" if text == "-1" else text


def _renamed(**names: str) -> Callable[[Any], Any]:
    """Returns a converter that replaces vLLM's names for some values with tune's."""
    return lambda text: names.get(str(text), text)


def _parsed(value: Any, opening: str = "[") -> Any:
    """Parses a JSON list or, with "{" as `opening`, an object. Any other value is returned as it is."""
    if not (isinstance(value, str) and value.startswith(opening) and len(value) < _MAX_JSON_CHARACTERS):
        return value
    try:
        return yaml.safe_load(value)
    except (yaml.YAMLError, RecursionError):
        return value


def _opposite(text: Any) -> Any:
    if str(text).lower() in _TRUE:
        return "false"
    if str(text).lower() in _FALSE:
        return "true"
    return text


def _adapters(given: Any) -> Any:
    """Reads --lora-modules, each of which is NAME=PATH or a JSON object with a name and a path."""
    adapters = {}
    for entry in given if isinstance(given, list) else [given]:
        module = _parsed(entry, "{")
        if isinstance(module, dict):
            adapters[str(module.get("name"))] = module.get("path")
        else:
            name, _, path = str(module).partition("=")
            adapters[name] = path
    return adapters


_same = _renamed()
# For each flag or environment variable that carries over: its knob, and the converter of its value.
CARRIED: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "model": ("model.name", _same),
    "revision": ("model.revision", _same),
    "dtype": ("model.dtype", _renamed(half="float16", float="float32")),
    "quantization": ("model.quantization", _same),
    "kv-cache-dtype": ("cache.dtype", _renamed(fp8_e4m3="fp8")),
    "max-model-len": ("model.max_model_len", _count),
    "load-format": ("model.load_format", _renamed(safetensors="auto", gguf="auto")),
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
# These are applied last: a TLS key needs its certificate, and a size beats a share or a default.
_LAST = ("ssl-keyfile", "kv-cache-memory-bytes", "max-loras")
# Values that ask for what tune does anyway.
_NEEDLESS = {
    **dict.fromkeys(("enable-chunked-prefill", "enable-auto-tool-choice", "disable-log-requests"), _TRUE),
    **dict.fromkeys(("kv-cache-dtype", "tokenizer-mode", "generation-config"), ("auto",)),
    "quantization": ("none", *STORED_QUANTIZATIONS),
    "distributed-executor-backend": ("mp", "uni"),
}
# Why a flag does not carry over, by a pattern for its name.
_REASONS = {
    "api-key|VLLM_API_KEY": "set TUNE_API_KEY instead",
    "hf-token|HF_TOKEN": "set HF_TOKEN in the environment",
    "distributed-executor-backend|data-parallel-.*|nnodes|node-rank|master-(addr|port)|headless": "see `cluster`",
    "kv-transfer-config|kv-offloading-.*|swap-space": "see `disaggregation` and cache.offload",
    "speculative-.*": "give --speculative-config as one JSON object",
    "(tool-call|reasoning)-parser": "tune takes the format from the chat template",
    "compilation-config|O[0-9]?": "tune records CUDA graphs by itself, and device.compile=true adds torch.compile",
    "seed": "give each request its own seed",
    "[A-Z0-9_]+": "it is an environment variable",
}


@dataclass
class Imported:
    """A recipe converted from vLLM's settings, with the flags that did not carry over."""

    recipe: Recipe
    left_behind: list[str] = field(default_factory=list)  # without the values, which may be secret
    notes: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """The recipe's YAML, under comments that list what did not carry over."""
        comments = [f"# Not carried over: {line}\n" for line in self.left_behind]
        return "".join(comments) + files.dump(self.recipe)


def import_recipe(words: Sequence[str], model: str | None) -> Imported:
    """Converts `words`, which are a file's name or a command line. `model` beats any model that they name."""
    if len(words) == 1 and " " in words[0].strip() and not os.path.isfile(words[0]):
        try:
            words = shlex.split(words[0].replace("\\\n", " "))
        except ValueError as error:
            raise ConfigError(f"cannot read the command line: {error}") from None
    options = _read_file(words[0]) if len(words) == 1 else _read_command(words)
    config_file = options.pop("config", None)
    if isinstance(config_file, str):
        options = _read_file(config_file) | options
    if model:
        options["model"] = model
    if not isinstance(options.get("model"), str):
        raise ConfigError("no model is named; give one with --model")
    return _convert(options)


def _convert(options: Options) -> Imported:
    """Applies one flag at a time, so that a value which the recipe refuses costs only its own flag."""
    settings: dict[str, Any] = {"name": files.name_from(Path(options["model"]).name), "model.name": options["model"]}
    imported = Imported(_recipe(settings))
    for flag in sorted(options, key=lambda flag: flag in _LAST):
        value = options[flag]
        shown = _display_name(flag)
        if str(value).lower() in _NEEDLESS.get(flag, ()):
            continue
        if flag in CARRIED:
            knob, convert = CARRIED[flag]
            try:
                usable, faults = _usable_part(settings, knob, convert(value))
            except ConfigError as error:
                usable = None
                faults = [str(error)]
            if usable is not None:
                settings[knob] = usable
                imported.recipe = _recipe(settings)
            imported.left_behind += [f"{shown}: {fault}" for fault in faults]
        else:
            reasons = (reason for pattern, reason in _REASONS.items() if re.fullmatch(pattern, flag))
            imported.left_behind.append(f"{shown}: {next(reasons, 'tune has no such setting')}")
    if "host" not in options:
        imported.notes.append("vLLM listens on all addresses, and tune on 127.0.0.1 unless server.host says otherwise.")
    if imported.recipe.cache.memory.endswith("%") and not imported.recipe.device.names_gpu:
        imported.notes.append("On a CPU, cache.memory is the cache's share of the memory that the weights leave.")
    return imported


def _display_name(flag: str) -> str:
    """Returns a flag with its dashes, or an environment variable, in a form that is safe in a one-line comment."""
    name = ascii(flag)[1:-1][:80]
    return name if flag.isupper() else f"--{name}"


def _usable_part(settings: dict[str, Any], knob: str, value: Any) -> tuple[Any, list[str]]:
    """Returns what the knob can take of a value, or None, and what is wrong with the rest.

    Of a mapping, each entry counts by itself. One may need another first, so those that fail get a second try.
    """
    fault = _first_fault(settings | {knob: value})
    if not fault:
        return value, []
    if not isinstance(value, dict):
        return None, [fault]
    # No other entry of `speculative` makes sense without these.
    kept = {key: value[key] for key in ("method", "model") if key in value} if knob == "speculative" else {}
    fault = _first_fault(settings | {knob: kept})
    if fault:
        return None, [fault]
    faults: dict[str, str] = {}
    for key in [*value, *value]:
        fault = _first_fault(settings | {knob: kept | {key: value[key]}})
        if fault:
            faults[key] = fault
        else:
            kept[key] = value[key]
    return kept or None, [fault for key, fault in faults.items() if key not in kept]


def _first_fault(settings: dict[str, Any]) -> str | None:
    """Says why these settings are no valid recipe, if they are not."""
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
        raise ConfigError(f"{document.location(('model',))}: this is a recipe already")
    options: Options = {}
    for key, value in document.data.items():
        if value is not None:
            _put(options, key, value)
    return options


def _read_command(words: Sequence[str]) -> Options:
    """Reads `[NAME=VALUE]... vllm serve ...`, or the same with `python -m vllm.entrypoints...`."""
    program_at, arguments = _find_program(words)
    options: Options = dict(word.split("=", 1) for word in words[:program_at] if re.match(r"[A-Z][A-Z0-9_]*=", word))
    for flag, *values in _group_by_flag(arguments):
        if _ends_with_the_model(flag.replace("_", "-"), values):
            options["model"] = values.pop()
        if len(values) == 1:
            _put(options, flag, values[0])
        elif values:
            _put(options, flag, values)
        elif flag != "model":
            _put(options, flag, "true")
    return options


def _find_program(words: Sequence[str]) -> tuple[int, Sequence[str]]:
    """Returns the index of the word that names vLLM, and the server's arguments."""
    at = next((i for i, word in enumerate(words) if re.fullmatch(r"(.*/)?vllm(\.entrypoints\..*)?", word)), None)
    if at is not None:
        is_a_module = "." in Path(words[at]).name
        if is_a_module:
            return at, words[at + 1 :]
        if words[at + 1 : at + 2] == ["serve"]:
            return at, words[at + 2 :]
    raise ConfigError("expected a YAML file, or `-- vllm serve MODEL --flags`")


def _group_by_flag(arguments: Sequence[str]) -> list[list[str]]:
    """Returns each flag, without its dashes, followed by its values. Words before the first flag are the model."""
    groups = [["model"]]
    for word in arguments:
        awaits_a_secret = len(groups[-1]) == 1 and _SECRET.fullmatch(groups[-1][0])
        if re.match(r"--?[A-Za-z]", word) and not awaits_a_secret:
            groups.append(word.lstrip("-").split("=", 1))
        elif word.strip():  # a pasted line break leaves a blank
            groups[-1].append(word)
    return groups


def _ends_with_the_model(flag: str, values: list[str]) -> bool:
    """Says whether the last word after a flag is not its value but the model, as in `--enforce-eager a/b`."""
    if _SWITCH.fullmatch(flag) and values and values[-1].lower() not in (*_TRUE, *_FALSE):
        return True
    takes_one_value = flag in CARRIED and flag not in _LIST_FLAGS
    return takes_one_value and len(values) == 2


def _put(options: Options, flag: str, value: Any) -> None:
    """Stores a flag under its long name. `no-X` becomes X, with the opposite value."""
    flag = _SHORT.get(flag, flag.replace("_", "-"))
    options[flag.removeprefix("no-")] = _opposite(value) if flag.startswith("no-") else value
