"""What a caller may ask of one generation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from tune.engine.errors import RequestError

MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 1024


def is_whole(value: object, low: float = -math.inf, high: float = math.inf) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high


def _is_number(value: object, low: float, high: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and not value < low and value <= high


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The names and defaults are vLLM's."""

    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 are off
    seed: int | None = None
    max_tokens: int | None = 16  # None runs to the end of the context
    stop: str | Sequence[str] | None = None  # cut from the text
    stop_token_ids: Sequence[int] | None = None  # kept in the output
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    def __post_init__(self) -> None:
        stops, stop_ids = self.stop_strings, self.stop_token_ids or ()
        rules = {
            "temperature": (_is_number(self.temperature, 0, 1e6), "a number from 0 to 1000000"),
            "top_p": (_is_number(self.top_p, 0, 1), "a number from 0 to 1"),
            "top_k": (is_whole(self.top_k, -1), "a whole number; 0 or -1 turns it off"),
            "seed": (self.seed is None or is_whole(self.seed, -(2**63), 2**64 - 1), "a 64-bit whole number"),
            "max_tokens": (self.max_tokens is None or is_whole(self.max_tokens, 1), "a whole number of at least 1"),
            "stop": (
                len(stops) <= MAX_STOP_STRINGS
                and all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops),
                f"at most {MAX_STOP_STRINGS} strings of 1 to {MAX_STOP_LENGTH} characters",
            ),
            "stop_token_ids": (len(stop_ids) <= MAX_STOP_TOKENS, f"at most {MAX_STOP_TOKENS} token ids"),
        }
        for field, (holds, expected) in rules.items():
            if not holds:
                raise RequestError(field, f"expected {expected}, got {getattr(self, field)!r:.80}")

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop or ()
