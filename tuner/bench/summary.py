"""The figures of one serve run, under the keys of `vllm bench serve` where it has one."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tune.tuner.bench.acceptance import Acceptance
from tune.tuner.bench.client import Result
from tune.tuner.bench.intervals import SECTIONS, outlasts_its_spans, rates_by_section, split
from tune.tuner.bench.metrics import latencies, needed_for, percentile_of, queue_keeps_growing, round_down, statistic
from tune.tuner.recipe.slo import Slo

# A client whose sends are later than this, at the 99th percentile, has not delivered the load.
MAX_SEND_LAG_S = 0.05
ALL_METRICS = ("ttft", "tpot", "itl", "max_itl", "e2e")


@dataclass(frozen=True)
class Figures:
    """What a report is to show."""

    metrics: Sequence[str] = ALL_METRICS
    percentiles: Sequence[float] = (90.0, 99.0)
    slos: Sequence[Slo] = ()
    good_within_s: Mapping[str, float] = field(default_factory=dict)  # by metric, for each single request

    @property
    def stats(self) -> dict[str, float | None]:
        return {"mean": None, "median": 50.0} | {f"p{percentile:g}": percentile for percentile in self.percentiles}


def json_name(metric: str) -> str:
    return "e2el" if metric == "e2e" else metric


@dataclass
class Summary:
    results: Sequence[Result]  # in order of arrival
    figures: Figures = field(default_factory=Figures)
    closed_loop: bool = False
    interrupted: bool = False
    num_too_long: int = 0
    acceptance: Acceptance = field(default_factory=Acceptance)

    @cached_property
    def done(self) -> list[Result]:
        return [result for result in self.results if not result.error]

    @cached_property
    def failures(self) -> dict[str, int]:
        """Messages that differ only in a number or an id are one cause, shown by the first of them."""
        errors, first_of = [result.error for result in self.results if result.error], dict[str, str]()
        causes = [first_of.setdefault(e[:9] + re.sub(r"[\w-]*\d[\w-]*", "#", e[9:]), e) for e in errors]
        return dict(Counter(causes).most_common())

    @property
    def completed(self) -> int:
        return len(self.done)

    @cached_property
    def duration_s(self) -> float:
        return max(result.ended for result in self.results) - self.results[0].due

    @property
    def offered_qps(self) -> float:
        return self._rate([result.due for result in self.results])

    @property
    def delivered_qps(self) -> float:
        return self._rate([result.sent for result in self.results])

    @property
    def served_qps(self) -> float:
        return self.completed / self.duration_s

    @property
    def good_qps(self) -> float | None:
        if not (limits := self.figures.good_within_s):
            return None
        good = [r for r in self.done if all(max(latencies(r, m), default=0) <= limit for m, limit in limits.items())]
        return len(good) / self.duration_s

    @cached_property
    def send_lag_s(self) -> float:
        """Waiting for room under --max-concurrency is no fault of the client's."""
        return percentile_of([result.sent - result.due for result in self.results if not result.held], 99)

    @property
    def valid(self) -> bool:
        return self.closed_loop or not self.send_lag_s > MAX_SEND_LAG_S

    @cached_property
    def overloaded(self) -> bool:
        return not self.closed_loop and queue_keeps_growing(self.results)

    @property
    def suggested_qps(self) -> float | None:
        """A rate with enough headroom below what was served to keep the queue short."""
        return round_down(0.7 * self.served_qps) if self.overloaded and self.completed else None

    @property
    def slo_s(self) -> dict[Slo, float]:
        return {slo: statistic(self.results, slo.metric, slo.percentile) for slo in self.figures.slos}

    @property
    def missed_an_slo(self) -> bool:
        return any(measured > slo.limit_s for slo, measured in self.slo_s.items())

    @cached_property
    def samples(self) -> dict[str, list[float]]:
        return {metric: sorted(s for r in self.results for s in latencies(r, metric)) for metric in ALL_METRICS}

    def latency_s(self, metric: str, percentile: float | None) -> float:
        return percentile_of(self.samples[metric], percentile)

    def tokens(self, kind: str) -> int:
        return sum(getattr(result, f"{kind}_tokens") for result in self.done)

    def to_json(self, detailed: bool = False) -> dict[str, Any]:
        """What is not finite is written as null."""
        inputs, outputs = self.tokens("input"), self.tokens("output")
        figures: dict[str, Any] = {
            "duration": self.duration_s,
            "completed": self.completed,
            "failed": len(self.results) - self.completed,
            "failures": self.failures,
            "offered_request_rate": self.offered_qps,
            "delivered_request_rate": self.delivered_qps,
            "request_throughput": self.served_qps,
            "request_goodput": self.good_qps,
            "output_throughput": outputs / self.duration_s,
            "total_token_throughput": (inputs + outputs) / self.duration_s,
            "total_input_tokens": inputs,
            "total_output_tokens": outputs,
            "total_cached_tokens": self.tokens("cached"),
            "overloaded": self.overloaded,
            "suggested_qps": self.suggested_qps,
            "p99_send_lag_ms": self.send_lag_s * 1e3,
            "valid": self.valid,
            "interrupted": self.interrupted,
            "rows_too_long": self.num_too_long,
            "slo_measured_ms": {slo.name: value * 1e3 for slo, value in self.slo_s.items()},
            **self.acceptance.to_json(),
        }
        start = self.results[0].due
        spans = [(result.chunks[0] - start, result.ended - start) for result in self.done]
        amounts = {
            "request_throughput": [1] * len(spans),
            "output_throughput": [result.output_tokens for result in self.done],
            "total_token_throughput": [result.input_tokens + result.output_tokens for result in self.done],
        }
        sections = {}
        if outlasts_its_spans(spans, self.duration_s):
            sections = {key: rates_by_section(spans, values, self.duration_s) for key, values in amounts.items()}
        for metric, (stat, percentile) in itertools.product(ALL_METRICS, (self.figures.stats | {"p99": 99.0}).items()):
            key = f"{stat}_{json_name(metric)}_ms"
            figures[key] = self.latency_s(metric, percentile) * 1e3
            if len(self.samples[metric]) >= SECTIONS * needed_for(percentile) and len(self.results) >= SECTIONS:
                sections[key] = [statistic(part, metric, percentile) * 1e3 for part in split(self.results)]
        for metric, values in self.samples.items():
            finite = values and math.isfinite(values[-1])
            figures[f"std_{json_name(metric)}_ms"] = float(np.std(values)) * 1e3 if finite else None
        return figures | {"sections": sections} | (self._details() if detailed else {})

    def _details(self) -> dict[str, list[Any]]:
        results = self.results
        return {
            "start_times": [result.due - results[0].due for result in results],
            "input_lens": [result.input_tokens for result in results],
            "output_lens": [result.output_tokens for result in results],
            "ttfts": [latencies(result, "ttft")[0] for result in results],
            "itls": [latencies(result, "itl") for result in results],
            "generated_texts": ["".join(result.texts) for result in results],
            "errors": [result.error or "" for result in results],
        }

    def _rate(self, times: list[float]) -> float:
        span_s = max(times) - min(times)
        return (len(times) - 1) / span_s if span_s and not self.closed_loop else math.inf
