"""Reads the files in which sentence-transformers declares a model's pooling, length, activation and default prompt."""

import re
from pathlib import Path

from msgspec.structs import replace

from tune.engine.errors import ConfigError
from tune.engine.models.families.classifier import activation_named
from tune.engine.models.loading import checkpoint_files, module_files
from tune.engine.models.spec.hf_config import HfConfig
from tune.engine.models.spec.model import ModelSpec
from tune.engine.protocol import Classifier, Pooling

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


def check_modules(folder: Path, is_classifier: bool) -> None:
    """Refuses a chain of modules that the engine cannot run."""
    kinds = ", ".join(each.kind for each in module_files.modules_of(folder))
    if is_classifier:
        pattern = "Transformer(, LogitScore)?"
        supported = "for a classifier, Transformer alone or with LogitScore"
    else:
        pattern = "Transformer, Pooling(, Dense)*(, Normalize)?"
        supported = "Transformer, Pooling, Dense, Normalize, in that order"
    if not re.fullmatch(pattern, kinds):
        raise ConfigError(f"the model's {checkpoint_files.MODULES} has {kinds:.200}; supported: {supported}")


def declared_classifier(folder: Path, classifier: Classifier) -> Classifier:
    """Returns a classifier with what a CrossEncoder has saved of its activation and its use of the chat template."""
    if activation := _settings(folder, LIBRARY_CONFIG).get("activation_fn"):
        classifier = replace(classifier, activation=activation_named(activation))
    module = _settings(folder, _MODULE_CONFIG)
    if modalities := module.section("modality_config").values:
        classifier = replace(classifier, templates_pairs="message" in modalities)
    options = module.section("processing_kwargs").section("chat_template")
    options.require(**dict.fromkeys(options.values.keys() - {"add_generation_prompt", "restore_suffix"}))
    return replace(classifier, adds_generation_prompt=options.flag("add_generation_prompt"))


def read_pooling(folder: Path, model: ModelSpec, adds_prompt: bool) -> Pooling:
    library = _settings(folder, LIBRARY_CONFIG)
    prompt = _default_prompt(library) if adds_prompt else ""
    lowers_case = _settings(folder, _MODULE_CONFIG).get("do_lower_case") is True
    if model.classifier:
        mode = model.classifier_layout.pooling
        return Pooling(mode=mode, normalises=False, lowers_case=lowers_case, prompt=prompt, is_declared=True)
    modules = module_files.modules_of(folder)
    config = HfConfig(checkpoint_files.read_json(modules[1].folder / "config.json"), source="the model's pooling")
    named = config.get("pooling_mode") or [mode for flag, mode in _MODES.items() if config.flag(f"pooling_mode_{flag}")]
    modes = (named if isinstance(named, list) else [named]) or ["mean"]
    if len(modes) > 1 or modes[0] not in _MODES.values():
        raise ConfigError(f"the model pools by {modes!s:.200}; supported: one of {', '.join(_MODES.values())}")
    if prompt and modes[0] != "lasttoken" and not config.flag("include_prompt", True):
        raise ConfigError(
            "the model leaves its default prompt out of the pooling (include_prompt is false), which is not "
            "supported; model.default_prompt=false embeds texts without it"
        )
    return Pooling(
        mode=modes[0],
        normalises=modules[-1].kind == "Normalize",
        lowers_case=lowers_case,
        prompt=prompt,
        dimensions=min(library.size("truncate_dim", model.output_size), model.output_size),
        is_declared=True,
    )


def _settings(folder: Path, name: str) -> HfConfig:
    return HfConfig(checkpoint_files.read_json_if_there(folder / name), source=f"its {name}")


def _default_prompt(library: HfConfig) -> str:
    if (name := library.get("default_prompt_name")) is None:
        return ""
    prompt = library.section("prompts").get(str(name))
    if not isinstance(prompt, str):
        library.refuse(f"its default_prompt_name {name!r:.40} is not among its prompts")
    return prompt
