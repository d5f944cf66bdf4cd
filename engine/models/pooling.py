"""How a checkpoint makes one vector of a text's states, as sentence-transformers declares it. It imports no torch."""

from pathlib import Path

from tune.engine.errors import ConfigError
from tune.engine.models import hub
from tune.engine.models.architecture import Architecture
from tune.engine.models.settings import Settings
from tune.engine.protocol import Pooling

# By the flag that older versions write.
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


def read(folder: Path | None, model: Architecture) -> Pooling:
    """Without a declaration, an encoder's states are averaged and a decoder's last is taken, at a length of 1."""
    if not folder or not (folder / hub.MODULES).is_file():
        return Pooling("lasttoken" if model.is_causal else "mean")
    modules = hub.read_any_json(folder / hub.MODULES)
    if not isinstance(modules, list) or not all(isinstance(each, dict) for each in modules):
        raise ConfigError(f"cannot read {folder / hub.MODULES}: expected a list of objects")
    kinds = [str(each.get("type")).rpartition(".")[2] for each in modules]
    if kinds not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ConfigError(
            f"the model's {hub.MODULES} has {', '.join(kinds):.200}; supported: Transformer, Pooling, Normalize"
        )
    config = Settings(hub.read_json(folder / str(modules[1].get("path")) / "config.json"), source="the model's pooling")
    named = config.get("pooling_mode") or [mode for flag, mode in _MODES.items() if config.flag(f"pooling_mode_{flag}")]
    modes = (named if isinstance(named, list) else [named]) or ["mean"]
    if len(modes) > 1 or modes[0] not in _MODES.values():
        raise ConfigError(f"the model pools by {modes!s:.200}; supported: one of {', '.join(_MODES.values())}")
    own = folder / "sentence_bert_config.json"
    return Pooling(modes[0], len(kinds) == 3, own.is_file() and hub.read_json(own).get("do_lower_case") is True)
