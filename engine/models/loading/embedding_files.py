"""Reads the files in which sentence-transformers declares a model's pooling, length and default prompt."""

from pathlib import Path

from tune.engine.errors import ConfigError
from tune.engine.models.loading import checkpoint_files
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.model import ModelSpec
from tune.engine.protocol import Pooling

LIBRARY_CONFIG = "config_sentence_transformers.json"
_MODULE_CONFIG = "sentence_bert_config.json"
# The pooling modes, by the flag that older versions of sentence-transformers write.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


def declared_length(folder: Path) -> int | None:
    """Returns the most tokens that sentence-transformers gives the model."""
    for file, key in ((_MODULE_CONFIG, "max_seq_length"), ("tokenizer_config.json", "model_max_length")):
        length = checkpoint_files.read_json_if_there(folder / file).get(key)
        if type(length) is int and length > 0:
            return length
    return None


def read_pooling(folder: Path, model: ModelSpec, adds_prompt: bool) -> Pooling:
    modules = checkpoint_files.read_any_json(folder / checkpoint_files.MODULES)
    if not isinstance(modules, list) or not all(isinstance(each, dict) for each in modules):
        raise ConfigError(f"cannot read {folder / checkpoint_files.MODULES}: expected a list of objects")
    kinds = [str(each.get("type")).rpartition(".")[2] for each in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ConfigError(
            f"the model's {checkpoint_files.MODULES} has {', '.join(kinds):.200}; "
            "supported: Transformer, Pooling, Normalize"
        )
    config = HfConfig(
        checkpoint_files.read_json(folder / str(modules[1].get("path")) / "config.json"), source="the model's pooling"
    )
    named = config.get("pooling_mode") or [mode for flag, mode in _MODES.items() if config.flag(f"pooling_mode_{flag}")]
    modes = (named if isinstance(named, list) else [named]) or ["mean"]
    if len(modes) > 1 or modes[0] not in _MODES.values():
        raise ConfigError(f"the model pools by {modes!s:.200}; supported: one of {', '.join(_MODES.values())}")
    library = HfConfig(checkpoint_files.read_json_if_there(folder / LIBRARY_CONFIG), source=f"its {LIBRARY_CONFIG}")
    prompt = _default_prompt(library) if adds_prompt else ""
    if prompt and modes[0] != "lasttoken" and not config.flag("include_prompt", True):
        raise ConfigError(
            "the model leaves its default prompt out of the pooling (include_prompt is false), which is not "
            "supported; model.default_prompt=false embeds texts without it"
        )
    return Pooling(
        mode=modes[0],
        normalises=len(kinds) == 3,
        lowers_case=checkpoint_files.read_json_if_there(folder / _MODULE_CONFIG).get("do_lower_case") is True,
        prompt=prompt,
        dimensions=min(library.size("truncate_dim", model.hidden_size), model.hidden_size),
    )


def _default_prompt(library: HfConfig) -> str:
    if (name := library.get("default_prompt_name")) is None:
        return ""
    prompt = library.section("prompts").get(str(name))
    if not isinstance(prompt, str):
        library.refuse(f"its default_prompt_name {name!r:.40} is not among its prompts")
    return prompt
