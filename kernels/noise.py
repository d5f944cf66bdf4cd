"""The sampling noise: a pure function of (seed, choice, position, token id), alike on every backend."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

_MASK = (1 << 64) - 1


def _splitmix(x: Any) -> Any:
    """The SplitMix64 hash, of an int or of an array of uint64."""
    x = (x + 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ x >> 30) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ x >> 27) * 0x94D049BB133111EB) & _MASK
    return x ^ x >> 31


def stream_key(seed: int, choice: int) -> int:
    """Returns the key of a sequence's noise, from its request's seed and its index among that request's choices."""
    return int(_splitmix(seed & _MASK)) ^ choice << 32


def noise_keys(stream_keys: NDArray[np.uint64], positions: NDArray[np.int32]) -> NDArray[np.int64]:
    """Returns the key for sampling at each position of each sequence."""
    return np.asarray(_splitmix(stream_keys ^ positions.astype(np.uint64))).view(np.int64)


def uniforms(keys: NDArray[np.int64]) -> NDArray[np.float32]:
    """Returns a number in [0, 1) for each key, for rejection sampling. It is independent of the key's Gumbel noise."""
    return np.asarray(_splitmix(keys.view(np.uint64)) >> 40, np.float32) / np.float32(1 << 24)


def _scramble(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's 32-bit finaliser."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ x >> np.uint32(shift)) * np.uint32(factor)
    return x ^ x >> np.uint32(16)


def gumbel(key: int, vocab_size: int) -> NDArray[np.float64]:
    """Returns a key's standard Gumbel noise for every token id."""
    low, high = np.uint32(key & 0xFFFFFFFF), np.uint32(key >> 32 & 0xFFFFFFFF)
    bits = _scramble(_scramble(np.arange(vocab_size, dtype=np.uint32) ^ low) + high)
    uniform = ((bits >> np.uint32(9)).astype(np.float64) + 0.5) / 2**23
    return -np.log(-np.log(uniform))
