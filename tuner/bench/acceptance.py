"""The acceptance rate of speculative decoding, from the counters that tune and vLLM export."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from tune.engine.protocol import EngineLoad
from tune.tuner.bench.server_metrics import read_metrics
from tune.tuner.bench.target import Target

RANDOM_PROMPTS = (
    "Random prompts say nothing about how many drafts real text would accept. "
    "Set workload.dataset to a file of prompts."
)
# Both are in the order of Acceptance's fields.
_JSON_KEYS = ("spec_decode_num_drafts", "spec_decode_draft_tokens", "spec_decode_accepted_tokens")
_COUNTERS = [f"vllm:spec_decode_num_{name}_total" for name in ("drafts", "draft_tokens", "accepted_tokens")]


@dataclass(frozen=True)
class Acceptance:
    """Counts of speculative decoding: the drafts, their tokens, and the tokens that were accepted."""

    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0

    @classmethod
    def of_server(cls, target: Target) -> Self:
        """Reads a server's /metrics. One that has no such counters has drafted nothing."""
        series = [each for each in read_metrics(target, _COUNTERS) if math.isfinite(each.value)]
        return cls(*(int(sum(each.value for each in series if each.name == name)) for name in _COUNTERS))

    @classmethod
    def of_core(cls, load: EngineLoad) -> Self:
        return cls(load.drafts, load.draft_tokens, load.accepted_tokens)

    @classmethod
    def from_json(cls, result: Mapping[str, Any]) -> Self:
        return cls(*(result.get(key, 0) for key in _JSON_KEYS))

    def since(self, before: "Acceptance") -> "Acceptance":
        """Returns the growth of the counters, or nothing if one has fallen, as it does when the server restarts."""
        growth = Acceptance(
            drafts=self.drafts - before.drafts,
            draft_tokens=self.draft_tokens - before.draft_tokens,
            accepted_tokens=self.accepted_tokens - before.accepted_tokens,
        )
        is_consistent = growth.draft_tokens > 0 and growth.drafts >= 0 and growth.accepted_tokens >= 0
        return growth if is_consistent else Acceptance()

    def to_json(self) -> dict[str, float]:
        """Returns the counts and rates under the keys of `vllm bench serve`."""
        if not self.drafts:
            return {}
        return dict(zip(_JSON_KEYS, vars(self).values(), strict=True)) | {
            "spec_decode_acceptance_rate": 100 * self.accepted_tokens / self.draft_tokens,
            "spec_decode_acceptance_length": 1 + self.accepted_tokens / self.drafts,
        }

    def __str__(self) -> str:
        return (
            f"{self.accepted_tokens / self.draft_tokens:.0%} of {self.draft_tokens:,} tokens accepted; "
            f"{1 + self.accepted_tokens / self.drafts:.2f} tokens a step where it drafted"
        )
