"""What the setting `cache.memory` comes to in bytes."""

from tune.engine.config.knobs import memory_bytes
from tune.engine.protocol import GpuMemory

# A CPU shares its memory with other programs. A GPU is usually the engine's alone.
_AUTO_ON_CPU = "25%"
_AUTO_ON_GPU = "90%"


def is_size(memory: str) -> bool:
    """Says whether `cache.memory` is a number of bytes, such as 4GiB, rather than a percentage or auto."""
    return memory != "auto" and "%" not in memory


def cache_bytes_on_cpu(memory: str, available_bytes: int) -> int:
    """Returns the cache's size. A percentage is of the memory that is available beside the weights."""
    return memory_bytes(_AUTO_ON_CPU if memory == "auto" else memory, available_bytes)


def cache_bytes_on_gpu(memory: str, gpu: GpuMemory) -> int:
    """Returns the cache's size. A percentage limits the whole engine, as vLLM's gpu_memory_utilization does."""
    if is_size(memory):
        return memory_bytes(memory, gpu.total_bytes)
    if memory == "auto":
        return memory_bytes(_AUTO_ON_GPU, gpu.free_bytes) - gpu.beside_cache_bytes
    return memory_bytes(memory, gpu.total_bytes) - gpu.beside_cache_bytes
