"""Loads a folder's tokenizer through transformers, which converts the older formats."""

from pathlib import Path
from typing import Any

from tune.engine.errors import ConfigError
from tune.engine.models.loading.checkpoint_files import KIMI_TOKENIZER, has_tokenizer, read_bytes, read_json_if_there


def load(folder: Path, trust_remote_code: bool) -> Any:
    """Returns a tokenizer that is backed by the `tokenizers` library."""
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    from tune.engine.models.loading import kimi_tokenizer

    # transformers reads config.json too, and fails on some that have a model_type it does not know, such as Kimi K2's.
    is_known = str(read_json_if_there(folder / "config.json").get("model_type")) in CONFIG_MAPPING
    config = None if is_known or trust_remote_code else PreTrainedConfig()
    try:
        if (folder / KIMI_TOKENIZER).is_file() and not (folder / "tokenizer.json").is_file():
            return kimi_tokenizer.load(folder)
        # Where mistral-common is installed, transformers would otherwise hand Mistral's models to that.
        tokenizer = AutoTokenizer.from_pretrained(
            folder, config=config, local_files_only=True, trust_remote_code=trust_remote_code, mistral_format=False
        )
    except Exception as error:
        raise ConfigError(f"cannot load the tokenizer in {folder}: {str(error).strip()}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"the tokenizer in {folder} is a {type(tokenizer).__name__}, which the tokenizers library cannot run; "
            "give the folder a tokenizer.json, and remove tokenizer_class from its tokenizer_config.json"
        )
    return tokenizer


def definition(folder: Path, trust_remote_code: bool) -> bytes | None:
    """Returns the text of a tokenizer.json, also for a folder that has none. A model with no tokenizer gives None."""
    if not has_tokenizer(folder):
        return None
    if not (file := folder / "tokenizer.json").is_file():
        return str(load(folder, trust_remote_code).backend_tokenizer.to_str()).encode()
    return read_bytes(file)
