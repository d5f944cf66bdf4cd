"""Opens a checkpoint in whichever format it has."""

from pathlib import Path

from tune.engine.models.gguf.file_names import is_gguf
from tune.engine.models.loading.folder_checkpoint import FolderCheckpoint
from tune.engine.models.loading.interface import Checkpoint


def at(path: Path) -> Checkpoint:
    """Returns the checkpoint in a folder or a GGUF file. Nothing is read until it is asked for."""
    if not is_gguf(path):
        return FolderCheckpoint(path)
    from tune.engine.models.loading.gguf_checkpoint import GgufCheckpoint  # which loads numpy

    return GgufCheckpoint(path)


def tokenizer_definition(path: Path | None, trust_remote_code: bool) -> bytes | None:
    """Returns the text of a model's tokenizer.json, or None for a model without files or without a tokenizer."""
    return at(path).tokenizer_definition(trust_remote_code) if path else None
