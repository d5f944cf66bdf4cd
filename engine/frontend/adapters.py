"""Resolves the `lora_request` argument of LLM and AsyncLLM."""

import os
from dataclasses import dataclass
from pathlib import Path

from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError, RequestError
from tune.engine.models.loading import hub
from tune.engine.models.lora import lora_files
from tune.engine.protocol import Adapter


@dataclass(frozen=True)
class LoRARequest:
    """A LoRA adapter given by its path, as in vLLM. It need not be listed, and its name and id are unused."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]


class AdapterResolver:
    """Finds the adapter that a request asks for: by its name in `lora.adapters`, or by a LoRARequest's path."""

    def __init__(self, config: EngineConfig, folder: Path | None) -> None:
        self._settings = config.lora
        self._model = hub.model_spec(config.model, folder)
        self._listed = lora_files.resolve_all(config, folder)
        self.notes = lora_files.notes_on(self._listed, config.model.name, folder)

    def find(self, wanted: str | LoRARequest | None) -> Adapter | None:
        if wanted is None:
            return None
        if isinstance(wanted, LoRARequest):
            return self._from_path(wanted)
        if not isinstance(wanted, str) or wanted not in self._listed:
            raise RequestError(
                "lora_request", f"{wanted!r:.200} is neither a LoRARequest nor one of {list(self._listed)}"
            )
        return self._listed[wanted]

    def _from_path(self, wanted: LoRARequest) -> Adapter:
        if not self._settings.slots:
            raise RequestError("lora_request", "needs an engine with enable_lora=True")
        try:
            return lora_files.resolve(os.fspath(wanted.lora_path), self._model, self._settings.max_lora_rank)
        except ConfigError as error:
            raise RequestError("lora_request", str(error).removeprefix("model.name: ")) from None
