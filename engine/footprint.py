"""The memory that a config takes. The engine sizes its cache by this, and `tune plan` foretells it by this."""

from dataclasses import dataclass, field

from tune.engine.config import EngineConfig
from tune.engine.errors import ConfigError, NotEnoughMemory
from tune.engine.knobs import format_bytes, memory_bytes
from tune.engine.models.dimensions import Dimensions
from tune.engine.models.shard import Shard, shards_of
from tune.engine.protocol import GpuMemory
from tune.engine.speculative.files import DraftFiles

_AUTO_ON_CPU, _AUTO_ON_GPU = "25%", "90%"


def is_size(memory: str) -> bool:
    """And not a share."""
    return memory != "auto" and "%" not in memory


def cache_bytes_on_cpu(memory: str, available_bytes: int) -> int:
    return memory_bytes(_AUTO_ON_CPU if memory == "auto" else memory, available_bytes)


def cache_bytes_on_gpu(memory: str, gpu: GpuMemory) -> int:
    """A share is that of the whole engine, as vLLM's gpu_memory_utilization."""
    if memory == "auto":
        return memory_bytes(_AUTO_ON_GPU, gpu.free_bytes) - gpu.beside_cache_bytes
    return memory_bytes(memory, gpu.total_bytes) - gpu.beside_cache_bytes * ("%" in memory)


@dataclass(frozen=True)
class CacheSize:
    num_blocks: int
    size_bytes: int
    tokens: int
    max_model_len: int
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Footprint:
    """Of one worker."""

    config: EngineConfig
    dimensions: Dimensions
    draft: DraftFiles | None = None
    shard: Shard = field(default_factory=Shard)

    @classmethod
    def of_workers(cls, config: EngineConfig, dimensions: Dimensions, draft: DraftFiles | None) -> list["Footprint"]:
        shards = shards_of(config, dimensions, draft.dimensions if draft else None)
        return [cls(config, dimensions, draft if shard.is_last else None, shard) for shard in shards]

    @property
    def dtype(self) -> str:
        return self.dimensions.dtype if self.config.model.dtype == "auto" else self.config.model.dtype

    @property
    def is_int8(self) -> bool:
        return self.config.model.quantization == "int8"

    @property
    def has_stated_size(self) -> bool:
        return is_size(self.config.cache.memory)

    @property
    def weight_bytes(self) -> int:
        """Includes the draft's, which have the same type."""
        return self.shard.parameters(self.dimensions) * self._parameter_bytes + self.draft_bytes

    @property
    def draft_bytes(self) -> int:
        return self.draft.parameters * self._parameter_bytes // self.shard.ranks if self.draft else 0

    @property
    def buffer_bytes(self) -> int:
        """Roughly, for the activations and the logits of the largest step."""
        model, limits = self.dimensions, self.config.scheduler
        activations = limits.max_num_batched_tokens * (6 * model.width + model.mlp_width // self.shard.ranks)
        # The drafter has logits too, and rejection keeps them and works on three copies.
        rows = self.config.max_draws * (5 if self.config.speculative.rejects else 1)
        return 4 * (
            activations + (rows + limits.max_num_seqs * bool(self.draft)) * model.vocab_size * self.shard.is_last
        )

    @property
    def context_len(self) -> int:
        wanted = self.config.model.max_model_len
        return self.dimensions.context_len if wanted == "auto" else wanted

    @property
    def block_bytes(self) -> int:
        """The draft's cache has as many blocks as the model's."""
        models = [self.shard.dimensions(self.dimensions)]
        if self.draft and self.draft.dimensions:
            models.append(self.shard.of_draft.dimensions(self.draft.dimensions))
        values = sum(2 * model.layers * model.kv_heads * model.head_size for model in models)
        return values * self._value_bytes * self.config.cache.block_size

    def check_model(self, available_bytes: int, weight_bytes: int = 0) -> None:
        """`weight_bytes` are those of all workers that share the memory, if there are several."""
        weight_bytes = weight_bytes or self.weight_bytes
        wanted, longest = self.config.model.max_model_len, self.dimensions.context_len
        if wanted != "auto" and wanted > longest:
            raise ConfigError(f"model.max_model_len is {wanted}, but the model's is {longest}")
        if weight_bytes >= available_bytes:
            raise NotEnoughMemory(
                f"the weights need {format_bytes(weight_bytes)}, and {format_bytes(available_bytes)} of memory is "
                "available for them. Use " + "model.quantization=int8 or " * (not self.is_int8) + "a smaller model."
            )

    def cache(self, available_bytes: int) -> CacheSize:
        """Takes its share of the memory that is available beside the weights."""
        if (size_bytes := cache_bytes_on_cpu(self.config.cache.memory, available_bytes)) > available_bytes:
            each = " for each worker" * (self.config.num_workers > 1)
            raise NotEnoughMemory(
                f"cache.memory is {format_bytes(size_bytes)}, but the weights leave only "
                f"{format_bytes(available_bytes)}{each}. Lower it, or give a share such as cache.memory=50%."
            )
        return self._in_blocks(size_bytes)

    def cache_on_gpu(self, gpu: GpuMemory) -> CacheSize:
        memory = self.config.cache.memory
        size_bytes, beside = cache_bytes_on_gpu(memory, gpu), format_bytes(gpu.beside_cache_bytes)
        allowed = f"cache.memory={memory} gives the engine {format_bytes(size_bytes + gpu.beside_cache_bytes)}"
        if size_bytes + gpu.beside_cache_bytes > gpu.free_bytes:
            raise NotEnoughMemory(
                f"{allowed}, with {beside} for the weights and the largest step, but the GPU has only "
                f"{format_bytes(gpu.free_bytes)} free. Lower cache.memory, or stop what else runs there."
            )
        if size_bytes <= 0:
            raise NotEnoughMemory(
                f"{allowed} of the GPU, and the weights and the largest step alone take {beside}. Raise cache.memory, "
                "lower scheduler.max_num_batched_tokens or scheduler.max_num_seqs, or use a smaller or int8 model."
            )
        return self._in_blocks(size_bytes)

    def _in_blocks(self, size_bytes: int) -> CacheSize:
        cache, wanted, block_bytes = self.config.cache, self.config.model.max_model_len, self.block_bytes
        if not (num_blocks := size_bytes // block_bytes):
            raise ConfigError(f"cache.memory={cache.memory} is {size_bytes} bytes, and one block takes {block_bytes}")
        tokens, context_len = num_blocks * cache.block_size, self.context_len
        problem = f"KV cache holds {tokens} tokens, fewer than the context of {context_len}"
        if context_len > tokens and wanted != "auto":
            raise ConfigError(f"the {problem}. Raise cache.memory or lower model.max_model_len.")
        notes = (f"The {problem}; raise cache.memory to serve longer requests.",) * (context_len > tokens)
        return CacheSize(num_blocks, num_blocks * block_bytes, tokens, min(context_len, tokens), notes)

    @property
    def _parameter_bytes(self) -> int:
        return 1 if self.is_int8 else self._value_bytes

    @property
    def _value_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2
