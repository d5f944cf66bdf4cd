"""How a model makes one vector of a text's states. It imports no torch."""

from pathlib import Path

from tune.engine.models.loading import checkpoints
from tune.engine.models.spec.model import ModelSpec
from tune.engine.protocol import Pooling


def read(path: Path | None, model: ModelSpec, adds_prompt: bool) -> Pooling:
    """Returns a checkpoint's pooling. By default, it is an encoder's mean state or a decoder's last, normalised."""
    declared = checkpoints.at(path).pooling(model, adds_prompt) if path else None
    if declared:
        return declared
    if model.classifier:
        return Pooling(model.classifier_layout.pooling, normalises=False)
    return Pooling("lasttoken" if model.is_causal else "mean")


def notes_on(pooling: Pooling) -> list[str]:
    if not pooling.prompt:
        return []
    return [
        f"Each text to embed or score gets the model's default prompt {pooling.prompt!r:.200} in front; "
        "model.default_prompt=false leaves it out."
    ]
