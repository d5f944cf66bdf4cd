"""A checkpoint as transformers saves it: config.json, tokenizer files, and safetensors or torch's files."""

import functools
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from tune.engine.config.model import ModelConfig
from tune.engine.errors import ConfigError
from tune.engine.models import families
from tune.engine.models.download import cache
from tune.engine.models.families.classifier import VERDICT_TOKENS_KEY
from tune.engine.models.gguf import file_names
from tune.engine.models.loading import checkpoint_files, embedding_files, module_files, tokenizer_files
from tune.engine.models.loading.checkpoint_files import ADAPTER_CONFIG, MODULES, read_json, read_json_if_there
from tune.engine.models.loading.implementation import read_spec
from tune.engine.models.loading.interface import Checkpoint
from tune.engine.models.spec.fallback import FallbackSpec
from tune.engine.models.spec.model import ModelSpec
from tune.engine.models.spec.overrides import overridden
from tune.engine.models.spec.quantization import Readers
from tune.engine.models.spec.tensor_names import TensorSlice, slices_of
from tune.engine.protocol import Pooling

if TYPE_CHECKING:
    from tune.kernels.quantized.weight import Weight


class FolderCheckpoint(Checkpoint):
    """A folder of a model's files, on this machine or in the hub's cache."""

    @property
    def hub_version(self) -> str | None:
        return cache.commit_of(self.path)

    def weight_files(self) -> list[Path]:
        return checkpoint_files.weight_files(self.path)

    def defining_files(self) -> list[Path]:
        modelopt = self.path / checkpoint_files.MODELOPT_CONFIG
        return [self.path / "config.json", *self.weight_files(), *filter(Path.is_file, [modelopt]), *self._head_files]

    def all_files(self) -> list[Path]:
        return sorted({*checkpoint_files.model_files(self.path), *self._head_files})

    def require_weights(self, name: str) -> None:
        for file in module_files.dense_weight_files(self.path):
            if not file.is_file():
                raise ConfigError(f"{name} lacks {file.relative_to(self.path)}; copy or download it again")
        missing = [file.name for file in self.weight_files() if not file.is_file()]
        if not missing:
            return
        self._refuse_other_contents(name)
        entries = checkpoint_files.weight_entries(self.path)
        if any((self.path / entry).is_file() for entry in entries):
            raise ConfigError(f"{name} lacks {', '.join(missing)}, which its index names; copy or download it again")
        message = f"{name} has no weights: none of {', '.join(entries)}"
        if variants := [*self.path.glob("model.*.safetensors"), *self.path.glob("*.index.*.json")]:
            message += (
                f". To load {min(variants).name}, rename it to one of those, or name it in config.json as "
                '"transformers_weights"'
            )
        raise ConfigError(message)

    def config(self, name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
        config = self._unchecked_config(name, overrides)
        families.read(config, name=name)
        return config

    def config_for(self, settings: ModelConfig) -> dict[str, Any]:
        config = self._unchecked_config(settings.name, settings.overrides)
        read_spec(config, settings, self.path)
        return config

    def spec(self, settings: ModelConfig) -> ModelSpec:
        """A checkpoint that declares a pooling may lack the head that its class has, and be meant for shorter texts."""
        wanted_len = None if settings.max_model_len == "auto" else settings.max_model_len
        model = read_spec(self._unchecked_config(settings.name, settings.overrides), settings, self.path)
        has_modules = (self.path / MODULES).is_file()
        if has_modules and isinstance(model, FallbackSpec):
            raise model.refusal(f"The {MODULES} of sentence-transformers")
        if has_modules:
            embedding_files.check_modules(self.path, is_classifier=model.classifier is not None)
        if model.classifier:
            classifier = embedding_files.declared_classifier(self.path, model.classifier)
            if settings.chat_template:
                classifier = msgspec.structs.replace(classifier, templates_pairs=True)
            model = replace(model, classifier=classifier)
        elif has_modules:
            model = replace(model, dense=module_files.dense_layers(self.path, model.hidden_size))
        else:
            return model
        longest = wanted_len or embedding_files.declared_length(self.path) or model.context_len
        return replace(model, has_head=model.has_head and model.tied, context_len=min(model.context_len, longest))

    def pooling(self, model: ModelSpec, adds_prompt: bool) -> Pooling | None:
        is_declared = (self.path / MODULES).is_file()
        return embedding_files.read_pooling(self.path, model, adds_prompt) if is_declared else None

    def generation_config(self) -> dict[str, Any]:
        return read_json_if_there(self.path / "generation_config.json")

    def tensors(self, model: ModelSpec) -> Readers:
        from tune.engine.models.loading import tensor_files

        if isinstance(model, FallbackSpec):
            raise model.refusal("Reading weights by a Llama's names, as draft heads do,")
        stored: Readers = tensor_files.readers(self.weight_files())
        if model.quantization:
            stored = model.quantization.assemble(stored)
        readers: dict[str, Callable[[], Weight]] = {
            name: functools.partial(_open_slice, read, part)
            for stored_name, read in stored.items()
            for name, part in slices_of(stored_name, model).items()
        }
        for index, file in enumerate(module_files.dense_weight_files(self.path)):
            for name, read in tensor_files.readers([file]).items():
                readers[f"model.dense.{index}.{name.removeprefix('linear.')}"] = read
        return readers

    def tokenizer(self, trust_remote_code: bool) -> Any | None:
        return tokenizer_files.load(self.path, trust_remote_code) if checkpoint_files.has_tokenizer(self.path) else None

    def tokenizer_definition(self, trust_remote_code: bool) -> bytes | None:
        return tokenizer_files.definition(self.path, trust_remote_code)

    def token_ids(self) -> dict[str, int] | None:
        model = read_json_if_there(self.path / "tokenizer.json").get("model")
        tokens = model.get("vocab") if isinstance(model, dict) else None
        if isinstance(tokens, list):  # a Unigram model has a token and a score for each id
            return {str(entry[0]): index for index, entry in enumerate(tokens) if isinstance(entry, list) and entry}
        return tokens if isinstance(tokens, dict) else None

    @property
    def _head_files(self) -> list[Path]:
        """The files of the modules that follow the pooling."""
        following = (each for each in module_files.modules_of(self.path) if each.kind in ("Dense", "LogitScore"))
        return [*(each.folder / "config.json" for each in following), *module_files.dense_weight_files(self.path)]

    def _unchecked_config(self, name: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
        if not (self.path / "config.json").is_file():
            self._refuse_other_contents(name)
        config = checkpoint_files.read_config(self.path)
        if token_ids := module_files.verdict_token_ids(self.path):
            config[VERDICT_TOKENS_KEY] = token_ids
        return overridden(config, overrides)

    def _refuse_other_contents(self, name: str) -> None:
        """Raises if the folder, which lacks a model's files, holds something else that can be served."""
        if (self.path / ADAPTER_CONFIG).is_file():
            raise is_an_adapter(name, self.path)
        files = [*self.path.glob("*.gguf"), *self.path.glob("*/*.gguf")]
        if ggufs := file_names.models_among(file.relative_to(self.path).as_posix() for file in files):
            example = shlex.quote(str(Path(name, ggufs[0])))
            raise ConfigError(
                f"{name} is a folder of GGUF files ({', '.join(ggufs):.500}). Name one, such as {example}"
            )


def is_an_adapter(name: str, folder: Path) -> ConfigError:
    base = read_json(folder / ADAPTER_CONFIG).get("base_model_name_or_path") or "BASE_MODEL"
    return ConfigError(
        f"{name} is a LoRA adapter, and not a whole model. Serve its base model, and list it as an adapter: "
        f"tune up {shlex.quote(str(base)):.200} {shlex.quote(f'lora.adapters={{NAME: {name}}}')}"
    )


def _open_slice(read: Callable[[], "Weight"], part: TensorSlice) -> "Weight":
    return part.of_weight(read())
