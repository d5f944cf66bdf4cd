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
_FLOAT32_BYTES = 4
# Not one of transformers' types. Each frequency is divided by its own factor, which is how a GGUF stores llama3.
FACTORS_ROPE_TYPE = "factors"


@dataclass(frozen=True)
class Rope:
    """A rotary position embedding: how fast each pair of a head's dimensions turns with the position."""

    frequencies: tuple[float, ...]  # radians per position, for each pair of dimensions
    gain: float = 1.0  # of queries and keys
    stretched_len: int = 0  # the context that it was stretched to, where a config does not say so itself
    # LongRoPE turns a sequence of up to `short_len` tokens by other frequencies.
    short_len: int = 0
    short_frequencies: tuple[float, ...] = ()
    # A pair is a dimension and the one so far after it. By default, the two halves of what is rotated are paired.
    pair_distance: int = 0
    pair_step: int = 1  # from one pair's first dimension to the next one's

    @classmethod
    def read(
        cls, config: HfConfig, head_size: int, context_len: int, theta: float = 10_000.0, share: float | None = None
    ) -> Self:
        """Reads `rope_parameters`. Older configs have `rope_scaling` instead, and some settings at their top.

        `share` is the part of a head that is rotated if the config names none. Without one, it must be the whole head.
        """
        own = rope_settings(config)
        if own.get("rope_type") == "proportional":
            return cls._proportional(own, head_size, theta)
        if share is None:
            own.require(partial_rotary_factor=1)
        elif (share := own.number("partial_rotary_factor", share)) > 1:
            config.refuse("its partial_rotary_factor must be at most 1")
        else:
            head_size = int(head_size * share)
        kind = str(own.get("rope_type", own.get("type", "default")))
        if kind not in _SCALINGS:
            raise ConfigError(f"the rope type {kind!r:.40} is not supported; supported: {', '.join(_SCALINGS)}")
        if head_size % 2 or not 0 < head_size <= 2 * _MOST_PAIRS:
            config.refuse(f"a head of {head_size} cannot be rotated in pairs")
        original = config.size(_ORIGINAL, own.size(_ORIGINAL, context_len), least=2)
        theta = own.number("rope_theta", theta)
        plain = [theta ** (-i / head_size) for i in range(0, head_size, 2)]
        frequencies, gain = _SCALINGS[kind](
            _Stretch(settings=own, plain=plain, theta=theta, original_len=original, context_len=context_len)
        )
        stretched = int(original * own.number("factor", 1))
        # With linear, some configs give the stretched length and some the original, so it takes the recipe's word.
        stretched_lens = {"yarn": stretched, "linear": min(stretched, config.max_model_len or 0)}
        if kind != "longrope":
            return cls(tuple(frequencies), gain, stretched_lens.get(kind, 0))
        short = tuple(_divided(plain, own.numbers("short_factor", len(plain))))
        if (config.max_model_len or context_len) <= original:
            return cls(short, gain)
        return cls(tuple(frequencies), gain, short_len=original, short_frequencies=short)

    @classmethod
    def _proportional(cls, settings: HfConfig, head_size: int, theta: float) -> Self:
        """Gemma 4 pairs the halves of the whole head, and leaves out the pairs that would turn most slowly."""
        pairs = int(settings.number("partial_rotary_factor", 1) * head_size // 2)
        if head_size % 2 or not 0 < pairs <= min(head_size // 2, _MOST_PAIRS):
            settings.refuse(f"{pairs} pairs of a head of {head_size} cannot be rotated")
        theta = settings.number("rope_theta", theta)
        frequencies = (theta ** (-2 * pair / head_size) / settings.number("factor", 1) for pair in range(pairs))
        return cls(tuple(frequencies), pair_distance=head_size // 2)

    def table_bytes(self, length: int) -> int:
        return (length + self.short_len) * 2 * len(self.frequencies) * _FLOAT32_BYTES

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


def rope_settings(config: HfConfig) -> HfConfig:
    """Returns a rope's settings, in whichever spelling the config has them."""
    outer = {name: config.get(name) for name in ("rope_theta", "partial_rotary_factor")}
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters").with_defaults(**outer)


_ORIGINAL = "original_max_position_embeddings"
_Scaled = tuple[list[float], float]  # frequencies and gain


@dataclass(frozen=True, kw_only=True)
class _Stretch:
    """What a scaling method starts from: the plain frequencies, and the contexts before and after."""

    settings: HfConfig
    plain: list[float]
    theta: float
    original_len: int
    context_len: int

    @property
    def factor(self) -> float:
        return self.settings.number("factor", self.context_len / self.original_len)

    def slowed(self, ramp: list[float]) -> list[float]:
        """Slows each pair by its place on a ramp: not at all at 0 or less, and by the whole factor at 1 or more."""
        shares = (min(max(each, 0), 1) for each in ramp)
        return [each * (1 - share + share / self.factor) for each, share in zip(self.plain, shares, strict=True)]


def _llama3(stretch: _Stretch) -> _Scaled:
    """Slows the pairs that turn few times over the original context."""
    few = stretch.settings.number("low_freq_factor")
    many = stretch.settings.number("high_freq_factor")
    turns = (stretch.original_len * frequency / math.tau for frequency in stretch.plain)
    return stretch.slowed([(many - each) / max(many - few, 1e-9) for each in turns]), 1.0


def _yarn(stretch: _Stretch) -> _Scaled:
    """As llama3, but its ramp is linear in the pair's number. It also sharpens attention."""

    def pair_that_turns(times: float) -> float:
        return len(stretch.plain) * math.log(stretch.original_len / (math.tau * times)) / (math.log(stretch.theta) or 1)

    def sharpness(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(stretch.factor, 1))

    first = pair_that_turns(stretch.settings.number("beta_fast", 32))
    last = pair_that_turns(stretch.settings.number("beta_slow", 1))
    if stretch.settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(stretch.plain) - 1)
    own = stretch.settings.number("mscale", 0)
    of_all = stretch.settings.number("mscale_all_dim", 0)
    gain = sharpness(own) / sharpness(of_all) if own and of_all else sharpness(1)
    ramp = [(pair - first) / (last - first or 0.001) for pair in range(len(stretch.plain))]
    return stretch.slowed(ramp), stretch.settings.number("attention_factor", gain)


def _longrope(stretch: _Stretch) -> _Scaled:
    """Divides each frequency by its own factor. These are the long ones, for sequences past the original context."""
    gain = math.sqrt(1 + math.log(max(stretch.factor, 1), stretch.original_len))
    frequencies = _divided(stretch.plain, stretch.settings.numbers("long_factor", len(stretch.plain)))
    return frequencies, stretch.settings.number("attention_factor", gain)


def _factors(stretch: _Stretch) -> _Scaled:
    return _divided(stretch.plain, stretch.settings.numbers("factors", len(stretch.plain))), 1.0


def _divided(frequencies: list[float], factors: list[float]) -> list[float]:
    return [each / factor for each, factor in zip(frequencies, factors, strict=True)]


_SCALINGS: dict[str, Callable[[_Stretch], _Scaled]] = {
    "default": lambda stretch: (stretch.plain, 1.0),
    "linear": lambda stretch: (stretch.slowed([1.0] * len(stretch.plain)), 1.0),
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    FACTORS_ROPE_TYPE: _factors,
}
