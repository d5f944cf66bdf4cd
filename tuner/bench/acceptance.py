"""How a server's speculative drafts fared, from the counters that tune and vLLM export."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tune.engine.protocol import EngineLoad
from tune.tuner.bench.target import Target, tls_context

RANDOM_PROMPTS = (
    "Random prompts say nothing about how many drafts real text would accept. "
    "Set workload.dataset to a file of prompts."
)
_KEYS = ("spec_decode_num_drafts", "spec_decode_draft_tokens", "spec_decode_accepted_tokens")
_COUNTERS = [f"vllm:spec_decode_num_{name}_total" for name in ("drafts", "draft_tokens", "accepted_tokens")]


@dataclass(frozen=True)
class Acceptance:
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0

    @classmethod
    def of_server(cls, target: Target) -> Self:
        """A server that has no such counters has drafted nothing."""
        with contextlib.suppress(httpx.HTTPError, ValueError, OverflowError):
            if target.root:
                url, headers = f"{target.root}/metrics", target.headers
                text = httpx.get(url, headers=headers, timeout=2, trust_env=False, verify=tls_context()).text
                lines = "".join(line + "\n" for line in text.splitlines() if line.startswith(tuple(_COUNTERS)))
                samples = [each for family in text_string_to_metric_families(lines) for each in family.samples]
                return cls(*(int(sum(each.value for each in samples if each.name == name)) for name in _COUNTERS))
        return cls()

    @classmethod
    def of_core(cls, load: EngineLoad) -> Self:
        return cls(load.drafts, load.draft_tokens, load.accepted_tokens)

    @classmethod
    def from_json(cls, result: Mapping[str, Any]) -> Self:
        return cls(*(result.get(key, 0) for key in _KEYS))

    def since(self, before: "Acceptance") -> "Acceptance":
        counts = [now - then for now, then in zip(vars(self).values(), vars(before).values(), strict=True)]
        return Acceptance(*counts) if min(counts) >= 0 and counts[1] else Acceptance()

    def to_json(self) -> dict[str, float]:
        """Under the keys of `vllm bench serve`."""
        if not self.drafts:
            return {}
        return dict(zip(_KEYS, vars(self).values(), strict=True)) | {
            "spec_decode_acceptance_rate": 100 * self.accepted_tokens / self.draft_tokens,
            "spec_decode_acceptance_length": 1 + self.accepted_tokens / self.drafts,
        }

    def __str__(self) -> str:
        return (
            f"{self.accepted_tokens / self.draft_tokens:.0%} of {self.draft_tokens:,} tokens accepted; "
            f"{1 + self.accepted_tokens / self.drafts:.2f} tokens a step where it drafted"
        )
