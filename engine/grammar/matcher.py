"""llguidance's matcher as a constraint of the core."""

import math
import time

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from tune.engine.errors import RequestError

# A slower mask fails its request, since the step waits for it. A usual one takes a thousandth of this.
MAX_MASK_CPU_S = 0.25


def build(tokenizer: LLTokenizer, source: str) -> LLMatcher:
    """Compiles a grammar without holding the GIL. It also computes the first mask, where some faults first show."""
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))
    _next_mask(matcher.deep_copy())
    return matcher


def _next_mask(matcher: LLMatcher) -> tuple[bytes, float]:
    """Returns the mask for the next token, and the CPU seconds that it took."""
    started = time.thread_time()
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        error = matcher.get_error().removesuffix("<non-verbose/>").strip()
        reason = "no text can go on from here and satisfy it" if error == "NoExtensionBias" else error[:500]
        raise RequestError(None, f"cannot be enforced: {reason}")
    cost_s = time.thread_time() - started
    if cost_s > MAX_MASK_CPU_S:
        raise RequestError(None, f"is too complex: one token's mask took more than {MAX_MASK_CPU_S} s")
    return mask, cost_s


class GrammarConstraint:
    """One request's position in a grammar. It implements the core's Constraint."""

    def __init__(self, compiled: LLMatcher, vocab_size: int) -> None:
        self.cost_s = 0.0
        self._compiled = compiled
        self._own: LLMatcher | None = None
        self._mask_bytes = math.ceil(vocab_size / 32) * 4  # a bit for each token, in whole 32-bit words

    @property
    def done(self) -> bool:
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def mask(self) -> bytes:
        self.cost_s = MAX_MASK_CPU_S  # if it fails
        mask, self.cost_s = _next_mask(self._matcher)
        return mask[: self._mask_bytes]

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)  # a failure shows in the next mask

    def try_advance(self, token_ids: list[int]) -> bool:
        """Advances over tokens that were not sampled under its masks, and returns whether it allows them all."""
        return self._matcher.try_consume_tokens(token_ids) == len(token_ids)

    def fork(self) -> "GrammarConstraint":
        """Returns a copy for drafts. Rolling back would not do: it cannot undo the error of a bad draft."""
        return GrammarConstraint(self._matcher, 8 * self._mask_bytes)

    @property
    def _matcher(self) -> LLMatcher:
        """The request's own matcher. It is copied on first use, while the model runs, and not while waiting."""
        if self._own is None:
            self._own = self._compiled.deep_copy()
        return self._own
