"""The statistics of one serving run. Its JSON uses the keys of `vllm bench serve` where that has one."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tune.engine.config.slo import Slo
from tune.tuner.bench.acceptance import Acceptance
from tune.tuner.bench.client import Result
from tune.tuner.bench.intervals import SECTIONS, has_independent_sections, rates_by_section, split
from tune.tuner.bench.metrics import latencies, needed_for, percentile_of, queue_keeps_growing, round_down, statistic

# A client whose sends are later than this, at the 99th percentile, has not delivered the load.
MAX_SEND_LAG_S = 0.05
ALL_METRICS = ("ttft", "tpot", "itl", "max_itl", "e2e")
_SUGGESTED_SHARE = 0.7  # of the served rate; it leaves enough headroom to keep the queue short
_STATUS_LENGTH = len("HTTP 500:")


@dataclass(frozen=True, kw_only=True)
class SummaryOptions:
    """Which statistics a summary reports, and which limits it compares them with."""

    metrics: Sequence[str] = ALL_METRICS
    percentiles: Sequence[float] = (90.0, 99.0)
    slos: Sequence[Slo] = ()
    goodput_limits_s: Mapping[str, float] = field(default_factory=dict)  # by metric, for each single request

    @property
    def stats(self) -> dict[str, float | None]:
        """The percentile of each statistic, by name. None is the mean."""
        return {"mean": None, "median": 50.0} | {f"p{percentile:g}": percentile for percentile in self.percentiles}


def json_name(metric: str) -> str:
    """Returns vLLM's name for a metric."""
    return "e2el" if metric == "e2e" else metric


@dataclass
class Summary:
    """The results of one serving run, and the rates, latencies and failures that follow from them."""

    results: Sequence[Result]  # in order of arrival
    _: KW_ONLY
    options: SummaryOptions = field(default_factory=SummaryOptions)
    closed_loop: bool = False
    interrupted: bool = False
    num_too_long: int = 0  # rows of the dataset that exceed the context
    acceptance: Acceptance = field(default_factory=Acceptance)

    @cached_property
    def done(self) -> list[Result]:
        """The requests that succeeded."""
        return [result for result in self.results if not result.error]

    @cached_property
    def failures(self) -> dict[str, int]:
        """The number of failed requests by cause, the most common first.

        Messages that differ only in a number or an id are one cause, which is shown as the first of them.
        """
        first_of_cause: dict[str, str] = {}
        counts = Counter[str]()
        for result in self.results:
            if result.error:
                status = result.error[:_STATUS_LENGTH]
                text = result.error[_STATUS_LENGTH:]
                cause = status + re.sub(r"[\w-]*\d[\w-]*", "#", text)
                counts[first_of_cause.setdefault(cause, result.error)] += 1
        return dict(counts.most_common())

    @property
    def completed(self) -> int:
        return len(self.done)

    @cached_property
    def duration_s(self) -> float:
        return max(result.ended for result in self.results) - self.results[0].due

    @property
    def offered_qps(self) -> float:
        """The rate that the schedule asked for."""
        return self._rate([result.due for result in self.results])

    @property
    def delivered_qps(self) -> float:
        """The rate at which the client did send."""
        return self._rate([result.sent for result in self.results])

    @property
    def served_qps(self) -> float:
        return self.completed / self.duration_s

    @property
    def good_qps(self) -> float | None:
        """The goodput: the rate of requests that kept within every limit. It is None without limits."""
        limits_s = self.options.goodput_limits_s
        if not limits_s:
            return None

        def is_good(result: Result) -> bool:
            return all(max(latencies(result, metric), default=0) <= limit_s for metric, limit_s in limits_s.items())

        return sum(map(is_good, self.done)) / self.duration_s

    @cached_property
    def send_lag_s(self) -> float:
        """How late the client sent, at the 99th percentile. A wait under --max-concurrency does not count."""
        return percentile_of([result.sent - result.due for result in self.results if not result.held], 99)

    @property
    def valid(self) -> bool:
        """Whether the client kept up with the schedule."""
        return self.closed_loop or not self.send_lag_s > MAX_SEND_LAG_S

    @cached_property
    def overloaded(self) -> bool:
        return not self.closed_loop and queue_keeps_growing(self.results)

    @property
    def suggested_qps(self) -> float | None:
        """After an overloaded run, a rate to try instead."""
        return round_down(_SUGGESTED_SHARE * self.served_qps) if self.overloaded and self.completed else None

    @property
    def slo_s(self) -> dict[Slo, float]:
        """The measured value of each SLO's statistic."""
        return {slo: statistic(self.results, slo.metric, slo.percentile) for slo in self.options.slos}

    @property
    def missed_an_slo(self) -> bool:
        return any(measured > slo.limit_s for slo, measured in self.slo_s.items())

    @cached_property
    def latencies_s(self) -> dict[str, list[float]]:
        """Every latency of the run, sorted, by metric."""
        return {
            metric: sorted(value for result in self.results for value in latencies(result, metric))
            for metric in ALL_METRICS
        }

    def latency_s(self, metric: str, percentile: float | None) -> float:
        return percentile_of(self.latencies_s[metric], percentile)

    @property
    def input_tokens(self) -> int:
        return sum(result.input_tokens for result in self.done)

    @property
    def output_tokens(self) -> int:
        return sum(result.output_tokens for result in self.done)

    @property
    def cached_tokens(self) -> int:
        return sum(result.cached_tokens for result in self.done)

    @cached_property
    def texts_by_request(self) -> list[int]:
        """How many texts each request that succeeded had to embed, rerank or classify."""
        return [len(result.sample.texts) if result.sample else 0 for result in self.done]

    @property
    def num_texts(self) -> int:
        return sum(self.texts_by_request)

    def to_json(self, detailed: bool = False) -> dict[str, Any]:
        """Returns the run's figures, and if `detailed` each request's. What is not finite is later written as null."""
        figures: dict[str, Any] = {
            "duration": self.duration_s,
            "completed": self.completed,
            "failed": len(self.results) - self.completed,
            "failures": self.failures,
            "offered_request_rate": self.offered_qps,
            "delivered_request_rate": self.delivered_qps,
            "request_throughput": self.served_qps,
            "request_goodput": self.good_qps,
            "output_throughput": self.output_tokens / self.duration_s,
            "total_token_throughput": (self.input_tokens + self.output_tokens) / self.duration_s,
            "total_input_tokens": self.input_tokens,
            "total_output_tokens": self.output_tokens,
            "total_cached_tokens": self.cached_tokens,
            "overloaded": self.overloaded,
            "suggested_qps": self.suggested_qps,
            "p99_send_lag_ms": self.send_lag_s * 1e3,
            "valid": self.valid,
            "interrupted": self.interrupted,
            "rows_too_long": self.num_too_long,
            "slo_measured_ms": {slo.name: value * 1e3 for slo, value in self.slo_s.items()},
            **self.acceptance.to_json(),
        }
        if self.num_texts:
            figures["total_input_sequences"] = self.num_texts
            figures["input_sequence_throughput"] = self.num_texts / self.duration_s
        sections = self._throughputs_by_section()
        stats = self.options.stats | {"p99": 99.0}
        for metric, (stat, percentile) in itertools.product(ALL_METRICS, stats.items()):
            key = f"{stat}_{json_name(metric)}_ms"
            figures[key] = self.latency_s(metric, percentile) * 1e3
            if len(self.latencies_s[metric]) >= SECTIONS * needed_for(percentile) and len(self.results) >= SECTIONS:
                sections[key] = [statistic(section, metric, percentile) * 1e3 for section in split(self.results)]
        for metric, values_s in self.latencies_s.items():
            are_finite = values_s and math.isfinite(values_s[-1])
            figures[f"std_{json_name(metric)}_ms"] = float(np.std(values_s)) * 1e3 if are_finite else None
        figures["sections"] = sections
        if detailed:
            figures |= self._details()
        return figures

    def _throughputs_by_section(self) -> dict[str, list[float]]:
        start = self.results[0].due
        # The tokens of an answer come from its first chunk on. A reply to texts has no chunk before its end.
        spans = [((each.sent if self.num_texts else each.chunks[0]) - start, each.ended - start) for each in self.done]
        if not has_independent_sections(spans, self.duration_s):
            return {}
        amounts = {
            "request_throughput": [1] * len(spans),
            "output_throughput": [result.output_tokens for result in self.done],
            "total_token_throughput": [result.input_tokens + result.output_tokens for result in self.done],
        }
        if self.num_texts:
            amounts["input_sequence_throughput"] = self.texts_by_request
        return {key: rates_by_section(spans, values, self.duration_s) for key, values in amounts.items()}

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
