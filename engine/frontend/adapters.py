"""The adapters that LLM and AsyncLLM can be asked for."""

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
    """An adapter that need not be listed, as in vLLM. Only its path counts."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]


class Adapters:
    def __init__(self, config: EngineConfig, folder: Path | None) -> None:
        self._settings, self._model = config.lora, hub.model_spec(config.model, folder)
        self._listed = lora_files.resolve_all(config, folder)
        self.notes = lora_files.notes_on(self._listed, config.model.name, folder)

    def find(self, wanted: str | LoRARequest | None) -> Adapter | None:
        if isinstance(wanted, LoRARequest):
            if not self._settings.slots:
                raise RequestError("lora_request", "needs an engine with enable_lora=True")
            try:
                return lora_files.resolve(os.fspath(wanted.lora_path), self._model, self._settings.max_lora_rank)
            except ConfigError as error:
                raise RequestError("lora_request", str(error).removeprefix("model.name: ")) from None
        if wanted is not None and (not isinstance(wanted, str) or wanted not in self._listed):
            raise RequestError(
                "lora_request", f"{wanted!r:.200} is neither a LoRARequest nor one of {list(self._listed)}"
            )
        return None if wanted is None else self._listed[wanted]
