"""Rotary position embeddings, and the ways to stretch them over a longer context."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from tune.engine.errors import ConfigError
from tune.engine.models.spec.hf_config import HfConfig

if TYPE_CHECKING:
    from torch import Tensor

_MOST_PAIRS = 4096


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair of dimensions
    gain: float = 1.0  # of queries and keys
    reach: int = 0  # the context that it was stretched to, where a config does not say so itself
    # LongRoPE turns a sequence of up to `short_len` tokens by other frequencies.
    short_len: int = 0
    short_frequencies: tuple[float, ...] = ()

    @classmethod
    def read(cls, config: HfConfig, head_size: int, context_len: int, theta: float = 10_000.0) -> Self:
        """Older configs have rope_scaling, and some of its settings at their top."""
        outer = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
        own = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters").over(**outer)
        own.require(partial_rotary_factor=1)
        if (kind := str(own.get("rope_type", own.get("type", "default")))) not in _SCALINGS:
            raise ConfigError(f"the rope type {kind!r:.40} is not supported; supported: {', '.join(_SCALINGS)}")
        if head_size % 2 or head_size > 2 * _MOST_PAIRS:
            config.refuse(f"a head of {head_size} cannot be rotated in pairs")
        original = config.size(_ORIGINAL, own.size(_ORIGINAL, context_len), least=2)
        theta = own.number("rope_theta", theta)
        plain = [theta ** (-i / head_size) for i in range(0, head_size, 2)]
        frequencies, gain = _SCALINGS[kind](_Stretch(own, plain, theta, original, context_len))
        stretched = int(original * own.number("factor", 1))
        # With linear, some configs give the stretched length and some the original, so it takes the recipe's word.
        reaches = {"yarn": stretched, "linear": min(stretched, config.max_model_len or 0)}
        if kind != "longrope":
            return cls(tuple(frequencies), gain, reaches.get(kind, 0))
        short = tuple(_divided(plain, own.numbers("short_factor", len(plain))))
        if (config.max_model_len or context_len) <= original:
            return cls(short, gain)
        return cls(tuple(frequencies), gain, short_len=original, short_frequencies=short)

    def table(self, length: int) -> "Tensor":
        """Returns [position, cosines then sines]. The positions of a short sequence follow, from row `length` on."""
        import numpy as np
        import torch

        parts = [(length, self.frequencies)]
        if self.short_len:
            parts.append((self.short_len, self.short_frequencies))
        angles = np.vstack(
            [np.outer(np.arange(rows, dtype=np.float32), np.array(each, np.float32)) for rows, each in parts]
        ).astype(float)
        # Rounding from float64 hides the last-bit differences between vector and scalar loops, which would make a row
        # depend on the table's length. Not with torch: its first cos on several threads is now and then less exact.
        return torch.from_numpy(self.gain * np.hstack([np.cos(angles), np.sin(angles)])).float()


_ORIGINAL = "original_max_position_embeddings"
_Scaled = tuple[list[float], float]  # frequencies and gain


@dataclass(frozen=True)
class _Stretch:
    settings: HfConfig
    plain: list[float]
    theta: float
    original_len: int
    context_len: int

    @property
    def factor(self) -> float:
        return self.settings.number("factor", self.context_len / self.original_len)

    def slowed(self, ramp: list[float]) -> list[float]:
        """A pair at 0 or less is left alone, and one at 1 or more is slowed by the whole factor."""
        shares = (min(max(each, 0), 1) for each in ramp)
        return [each * (1 - share + share / self.factor) for each, share in zip(self.plain, shares, strict=True)]


def _llama3(s: _Stretch) -> _Scaled:
    """Slows the pairs that turn few times over the original context."""
    few, many = s.settings.number("low_freq_factor"), s.settings.number("high_freq_factor")
    turns = (s.original_len * frequency / math.tau for frequency in s.plain)
    return s.slowed([(many - each) / max(many - few, 1e-9) for each in turns]), 1.0


def _yarn(s: _Stretch) -> _Scaled:
    """As llama3, but its ramp is linear in the pair's number. It also sharpens attention."""

    def pair_that_turns(times: float) -> float:
        return len(s.plain) * math.log(s.original_len / (math.tau * times)) / (math.log(s.theta) or 1)

    def sharpness(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(s.factor, 1))

    first, last = (
        pair_that_turns(s.settings.number("beta_fast", 32)),
        pair_that_turns(s.settings.number("beta_slow", 1)),
    )
    if s.settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(s.plain) - 1)
    own, of_all = s.settings.number("mscale", 0), s.settings.number("mscale_all_dim", 0)
    gain = sharpness(own) / sharpness(of_all) if own and of_all else sharpness(1)
    ramp = [(pair - first) / (last - first or 0.001) for pair in range(len(s.plain))]
    return s.slowed(ramp), s.settings.number("attention_factor", gain)


def _longrope(s: _Stretch) -> _Scaled:
    """For a sequence that is longer than the original context."""
    gain = math.sqrt(1 + math.log(max(s.factor, 1), s.original_len))
    return _divided(s.plain, s.settings.numbers("long_factor", len(s.plain))), s.settings.number(
        "attention_factor", gain
    )


def _divided(frequencies: list[float], factors: list[float]) -> list[float]:
    return [each / factor for each, factor in zip(frequencies, factors, strict=True)]


_SCALINGS: dict[str, Callable[[_Stretch], _Scaled]] = {
    "default": lambda s: (s.plain, 1.0),
    "linear": lambda s: (s.slowed([1.0] * len(s.plain)), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
