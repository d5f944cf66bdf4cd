"""Reads the options of `vllm serve`, from its arguments or its config file, in all the spellings that it takes."""

import json
import re
from collections.abc import Sequence
from typing import Any

from tune.engine.errors import ConfigError
from tune.tuner.recipe.document import Document
from tune.tuner.recipe.vllm.flags import CARRIED, FALSE, TRUE, opposite, parsed

Options = dict[str, Any]  # by a flag's long name, without its dashes; a value is text, a list or a mapping

# Short flags, and flags that stand for one key of another.
_ALIASES = {
    "q": "quantization",
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "ep": "enable-expert-parallel",
    "dcp": "decode-context-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "dp": "data-parallel-size",
    "dpa": "data-parallel-address",
    "dpb": "data-parallel-backend",
    "dpe": "data-parallel-external-lb",
    "dph": "data-parallel-hybrid-lb",
    "dpl": "data-parallel-size-local",
    "dpm": "data-parallel-multi-port-external-lb",
    "dpn": "data-parallel-rank",
    "dpp": "data-parallel-rpc-port",
    "dpr": "data-parallel-start-rank",
    "n": "nnodes",
    "r": "node-rank",
    "asc": "api-server-count",
    "ac": "attention-config",
    "cc": "compilation-config",
    "dc": "diffusion-config",
    "sc": "speculative-config",
    **dict.fromkeys(("O", "O0", "O1", "O2", "O3"), "optimization-level"),
    "spec-method": "speculative-config.method",
    "spec-model": "speculative-config.model",
    "spec-tokens": "speculative-config.num_speculative_tokens",
    "speculative-model": "speculative-config.model",
    "num-speculative-tokens": "speculative-config.num_speculative_tokens",
    "rope-scaling": "hf-overrides.rope_scaling",
    "rope-theta": "hf-overrides.rope_theta",
}
_SECRETS = ("api-key", "hf-token")  # a value of theirs may begin with a dash
# vLLM takes any unambiguous beginning of a flag. These are the flags for which that matters here.
_ABBREVIATED = (*CARRIED, *_SECRETS, "config", "generation-config", "enable-auto-tool-choice", "reasoning-parser")
# Flags that take no value, or only true or false.
_SWITCH = re.compile(r"(no|enable|disable|enforce|trust|skip|use|allow|async)-.*|.*-(only|lb)|headless")
_LIST_FLAGS = ("served-model-name", "lora-modules", "device-ids")  # those of CARRIED that take several values
# In a config file, no schema gives the types of these mappings' values.
_FREE_FORM = (("hf_overrides",), ("override_generation_config",), ("rope_scaling",))


def from_file(content: bytes, name: str) -> Options:
    document = Document()
    document.read(content, name, expected="vLLM's settings, such as `max-num-seqs: 64`", free_form=_FREE_FORM)
    if isinstance(document.data.get("model"), dict):
        raise ConfigError(f"{document.location(('model',))}: this is a recipe already")
    options: Options = {}
    for key, value in document.data.items():
        if value is not None:
            _put(options, _long_name(key), value)
    return options


def from_arguments(arguments: Sequence[str]) -> Options:
    options: Options = {}
    for flag, *values in _group_by_flag(arguments):
        if _ends_with_the_model(flag, values):
            options["model"] = values.pop()
        if len(values) == 1:
            _put(options, flag, values[0])
        elif values:
            _put(options, flag, values)
        elif flag != "model":
            _put(options, flag, "true")
    return options


def _group_by_flag(arguments: Sequence[str]) -> list[list[str]]:
    """Returns each flag's long name, followed by its values. Words before the first flag are the model."""
    groups = [["model"]]
    for word in arguments:
        awaits_a_secret = len(groups[-1]) == 1 and groups[-1][0] in _SECRETS and not word.startswith("--")
        if re.match(r"--?[A-Za-z]", word) and not awaits_a_secret:
            flag, *value = word.lstrip("-").split("=", 1)
            groups.append([_long_name(flag), *value])
        elif word.strip():  # a pasted line break leaves a blank
            groups[-1].append(word)
    return groups


def _long_name(flag: str) -> str:
    """Spells a flag out. The keys after a dot, as in `-sc.num_speculative_tokens`, stay as they are."""
    name, dot, keys = flag.partition(".")
    name = name.replace("_", "-")
    if name in _ALIASES:
        return _ALIASES[name] + dot + keys
    negation = "no-" if name.startswith("no-") else ""
    completions = [negation + each for each in _ABBREVIATED if (negation + each).startswith(name)]
    return (completions[0] if len(completions) == 1 else name) + dot + keys


def _ends_with_the_model(flag: str, values: list[str]) -> bool:
    """Says whether the last word after a flag is not its value but the model, as in `--enforce-eager a/b`."""
    name = flag.partition(".")[0]
    if _SWITCH.fullmatch(flag) and values and values[-1].lower() not in (*TRUE, *FALSE):
        return True
    takes_one_value = name in (*CARRIED, "config", "reasoning-parser") and name not in _LIST_FLAGS
    return takes_one_value and len(values) == 2


def _put(options: Options, flag: str, value: Any) -> None:
    """Stores a flag's value. `no-X` becomes X with the opposite value, and `X.KEY` an entry of X's JSON object."""
    name, *keys = flag.split(".")
    if name.startswith("no-"):
        options[name.removeprefix("no-")] = opposite(value)
        return
    if keys:
        value = _json_value(value)
        if keys[-1].endswith("+"):  # the items of a list
            keys[-1] = keys[-1].removesuffix("+")
            value = value if isinstance(value, list) else str(value).split(",")
        for key in reversed(keys):
            value = {key: value}
    options[name] = _merged(options.get(name), value)


def _json_value(text: Any) -> Any:
    try:
        return json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return parsed(text)


def _merged(earlier: Any, later: Any) -> Any:
    """Joins two values of one flag, if both are JSON objects. Otherwise the later one counts."""
    first = parsed(earlier)
    second = parsed(later)
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return later
    return first | {key: _merged(first.get(key), value) for key, value in second.items()}
