"""The checkpoint: a model as it is stored, whatever its format.

Only `tensors` imports torch, and only the tokenizer's methods may import transformers.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tune.engine.config.model import ModelConfig
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.quantization import Readers
from tune.engine.protocol import Pooling


class Checkpoint(ABC):
    """A model's config, tensors and tokenizer. Processes pass on its `path`, and open that with `checkpoints.at`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    @abstractmethod
    def hub_version(self) -> str | None:
        """For a checkpoint in the hub's cache, a text that identifies it even before its weights are there."""

    @abstractmethod
    def weight_files(self) -> list[Path]:
        """Returns the files that should hold the weights. They need not exist."""

    @abstractmethod
    def defining_files(self) -> list[Path]:
        """Returns the files that decide what the model computes. Stored keys and fingerprints are made of them."""

    @abstractmethod
    def all_files(self) -> list[Path]:
        """Returns all files that an engine may read."""

    @abstractmethod
    def require_weights(self, name: str) -> None:
        """Raises unless all weights are there. `name` is the user's for the model."""

    @abstractmethod
    def config(self, name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the contents of a config.json with some changes, and refuses a model that no family can run."""

    def config_for(self, settings: ModelConfig) -> dict[str, Any]:
        """Like `config`, but it also accepts a model that can run through transformers, if the settings allow."""
        return self.config(settings.name, settings.overrides)

    @abstractmethod
    def spec(self, settings: ModelConfig) -> ModelSpec: ...

    @abstractmethod
    def pooling(self, model: ModelSpec, adds_prompt: bool) -> Pooling | None:
        """Returns how it makes one vector of a text's states, if it says."""

    @abstractmethod
    def generation_config(self) -> dict[str, Any]:
        """Returns its defaults for sampling and its end tokens, as in a generation_config.json."""

    @abstractmethod
    def tensors(self, model: ModelSpec) -> Readers:
        """Returns a function that opens each weight, by its name in a Llama."""

    @abstractmethod
    def tokenizer(self, trust_remote_code: bool) -> Any | None:
        """Returns transformers' tokenizer, with the chat template; or None, if the model has none."""

    @abstractmethod
    def tokenizer_definition(self, trust_remote_code: bool) -> bytes | None:
        """Returns the same tokenizer as the text of a tokenizer.json."""

    @abstractmethod
    def token_ids(self) -> dict[str, int] | None:
        """Returns the ids of its tokens, if they are quick to read. Added tokens may be left out."""
