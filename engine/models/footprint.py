"""The memory that a config takes. The engine sizes its cache by this, and `tune plan` foretells it by this."""

from dataclasses import dataclass, field

from tune.engine.config.knobs import format_bytes, memory_bytes
from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError, NotEnoughMemory
from tune.engine.kv_cache.groups import CacheGroups
from tune.engine.models.drafts.files import DraftFiles
from tune.engine.models.spec.architecture import Architecture
from tune.engine.models.spec.shard import Shard, shards_of
from tune.engine.protocol import GpuMemory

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
    shape: Architecture
    draft: DraftFiles | None = None
    shard: Shard = field(default_factory=Shard)
    is_on_gpu: bool = False

    @classmethod
    def of_workers(
        cls,
        config: EngineConfig,
        shape: Architecture,
        draft: DraftFiles | None,
        is_on_gpu: bool = False,
        replica: int = 0,
    ) -> list["Footprint"]:
        if not shape.has_head and (config.speculative.method != "none" or config.connector):
            raise ConfigError("this model only embeds, so it takes no speculative, disaggregation or cache.offload")
        shards = shards_of(config, shape, draft.shape if draft else None, replica)
        return [cls(config, shape, draft if shard.is_last else None, shard, is_on_gpu) for shard in shards]

    @property
    def dtype(self) -> str:
        """float32 would leave a GPU's tensor cores idle."""
        if self.config.model.dtype != "auto":
            return self.config.model.dtype
        return "bfloat16" if self.is_on_gpu and self.shape.dtype == "float32" else self.shape.dtype

    @property
    def notes(self) -> list[str]:
        if self.config.model.dtype != "auto" or self.dtype == self.shape.dtype:
            return []
        return ["The float32 checkpoint runs in bfloat16, for the GPU's tensor cores; model.dtype=float32 keeps it."]

    @property
    def is_int8(self) -> bool:
        return self.config.model.quantization == "int8"

    @property
    def has_stated_size(self) -> bool:
        return is_size(self.config.cache.memory)

    @property
    def weight_bytes(self) -> int:
        """Includes the draft's, which have the same type, and the room for adapters."""
        return self.shard.parameters(self.shape) * self._parameter_bytes + self.draft_bytes + self.adapter_bytes

    @property
    def adapter_bytes(self) -> int:
        """A CPU fills only what their ranks need."""
        lora, own = self.config.lora, self.shard.part_of(self.shape)
        sizes = (size for layer in self.shard.layers(own.layers) for size in own.projections(layer).values())
        return self._value_bytes * lora.slots * lora.max_lora_rank * sum(map(sum, sizes))

    @property
    def groups(self) -> CacheGroups:
        return CacheGroups.of(self.shape) if self.config.frees_windows else CacheGroups()

    @property
    def draft_bytes(self) -> int:
        return self.draft.parameters * self._parameter_bytes // self.shard.ranks if self.draft else 0

    @property
    def buffer_bytes(self) -> int:
        """Roughly, for the activations and the logits of the largest step."""
        model, limits = self.shape, self.config.scheduler
        answers = model.width * (model.mixture.choices + 2) * self.shard.replicas * 2 if model.mixture else 0
        activations = limits.max_num_batched_tokens * (6 * model.width + model.mlp_width // self.shard.ranks + answers)
        # The drafter has logits too, and rejection keeps them and works on three copies.
        rows = self.config.max_draws * (5 if self.config.speculative.rejects else 1)
        return 4 * (
            activations + (rows + limits.max_num_seqs * bool(self.draft)) * model.vocab_size * self.shard.is_last
        )

    @property
    def context_len(self) -> int:
        wanted = self.config.model.max_model_len
        if wanted != "auto":
            return wanted
        return min(self.shape.context_len, self._longest_step)

    @property
    def block_bytes(self) -> int:
        """The draft's cache has as many blocks as one of the model's groups."""
        own, groups = self.shard.part_of(self.shape), self.groups
        values = groups.num_caches(own, self.shard.layers(own.layers)) * own.kv_heads * own.head_size
        if self.draft and self.draft.shape:
            draft = self.shard.of_draft.part_of(self.draft.shape)
            values += -(-draft.layers * draft.kv_heads * draft.head_size // groups.count)
        return 2 * values * self._value_bytes * self.config.cache.block_size

    def check_model(self, available_bytes: int, weight_bytes: int = 0) -> None:
        """`weight_bytes` are those of all workers that share the memory, if there are several."""
        weight_bytes = weight_bytes or self.weight_bytes
        wanted, longest = self.config.model.max_model_len, self.shape.context_len
        if wanted != "auto" and wanted > longest:
            raise ConfigError(f"model.max_model_len is {wanted}, but the model's is {longest}")
        if self.context_len > self._longest_step:
            raise ConfigError(
                f"an encoder takes a text in one step, so raise scheduler.max_num_batched_tokens to {wanted}"
            )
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
        num_blocks, groups, context_len = size_bytes // block_bytes, self.groups, self.context_len
        if not (tokens := groups.longest(num_blocks, cache.block_size, context_len)):
            least = block_bytes * groups.count
            raise ConfigError(f"cache.memory={cache.memory} is {size_bytes} bytes, and one block takes {least}")
        problem = f"KV cache holds {tokens} tokens, fewer than the context of {context_len}"
        if context_len > tokens and wanted != "auto":
            raise ConfigError(f"the {problem}. Raise cache.memory or lower model.max_model_len.")
        notes = (f"The {problem}; raise cache.memory to serve longer requests.",) * (context_len > tokens)
        if self.shape.context_len > context_len and wanted == "auto":
            notes += (
                f"Texts are limited to scheduler.max_num_batched_tokens, {context_len}, since each takes one step.",
            )
        return CacheSize(
            num_blocks, num_blocks * block_bytes, num_blocks // groups.count * cache.block_size, tokens, notes
        )

    @property
    def _longest_step(self) -> int:
        return 1 << 62 if self.shape.is_causal else self.config.scheduler.max_num_batched_tokens

    @property
    def _parameter_bytes(self) -> int:
        return 1 if self.is_int8 else self._value_bytes

    @property
    def _value_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2
