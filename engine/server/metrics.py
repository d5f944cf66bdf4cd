"""The figures behind /metrics and `tune ps`. Where vLLM has one, it has vLLM's name and labels."""

import math
import os
import time
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from typing import Any, get_args

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.multiprocess import MultiProcessCollector

from tune.engine.frontend.outputs.generation import Generation
from tune.engine.frontend.streams import Frontend
from tune.engine.protocol import NewTokens, ReplicaInfo, TransferFault
from tune.engine.runtime.messages import Activity
from tune.engine.server.launch import SHARED_METRICS_VARIABLE
from tune.engine.server.limits.shared_counters import SharedCounters
from tune.engine.server.trace import CLIENT_LEFT, Trace

SLO_WINDOW_S = 300
_LABELS = ["engine", "model_name"]
_SECONDS = [round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 1.5, 2, 3, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_OF_A_REPLICA: list[tuple[Any, str, str, str]] = [
    (GaugeMetricFamily, "tune_replica_requests_running", "Choices in a replica's batch.", "running"),
    (GaugeMetricFamily, "tune_replica_requests_waiting", "Choices that wait at a replica.", "waiting"),
    (GaugeMetricFamily, "tune_replica_prompt_tokens_waiting", "Prompt tokens that wait there.", "waiting_tokens"),
    (GaugeMetricFamily, "tune_replica_kv_blocks_used", "A replica's KV blocks in use.", "used_blocks"),
    (GaugeMetricFamily, "tune_replica_kv_transfers", "Its KV transfers under way.", "transfers"),
    (CounterMetricFamily, "tune_replica_prompt_tokens_computed", "Prompt tokens that it computed.", "computed_tokens"),
    (CounterMetricFamily, "tune_replica_dummy_steps", "Steps that it ran only for its experts' sake.", "dummy_steps"),
]


class Attainment:
    """The share of recent requests that kept every limit of the SLOs."""

    def __init__(self) -> None:
        self._limits_s: Mapping[str, float] = {}
        self._seconds = deque[list[int]]()  # the second, its requests, and those within the limits

    def set_limits(self, limits_s: Mapping[str, float]) -> None:
        if limits_s != self._limits_s:
            self._limits_s = limits_s
            self._seconds.clear()

    def count(self, trace: Trace, now: float) -> None:
        """A failure or a full queue is late. A bad request does not count, nor a client that left in good time."""
        status, is_late = trace.status or 500, trace.exceeds(self._limits_s)
        if self._limits_s and (status == 200 or status >= 500 or (status == CLIENT_LEFT and is_late)):
            if not self._seconds or self._seconds[-1][0] != int(now):
                self._seconds.append([int(now), 0, 0])
            self._seconds[-1][1] += 1
            self._seconds[-1][2] += status == 200 and not is_late

    def counts(self, now: float) -> tuple[int, int]:
        """Returns the recent requests, and how many of them were within the limits."""
        while self._seconds and self._seconds[0][0] <= now - SLO_WINDOW_S:
            self._seconds.popleft()
        return sum(second[1] for second in self._seconds), sum(second[2] for second in self._seconds)


class Metrics:
    """They cover all API servers of the port. With several, prometheus_client keeps the counts in files."""

    def __init__(self, frontend: Frontend, model_name: str, board: SharedCounters) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.attainment = Attainment()
        self._ttft_s, self._num_ttfts, self._itl_s, self._num_itls = 0.0, 0, 0.0, 0
        self._frontend, self._labels, self._registry = frontend, ["0", model_name], prometheus.CollectorRegistry()
        self._prompt = self._counter("vllm:prompt_tokens", "Tokens in prompts.")
        self._generated = self._counter("vllm:generation_tokens", "Tokens generated.")
        self._queries = self._counter("vllm:prefix_cache_queries", "Tokens looked for in the prefix cache.")
        self._hits = self._counter("vllm:prefix_cache_hits", "Tokens found in the prefix cache.")
        self._ttft = self._histogram("vllm:time_to_first_token_seconds", "From arrival to the first token.")
        self._itl = self._histogram("vllm:inter_token_latency_seconds", "Between the tokens of a choice.")
        self._e2e = self._histogram("vllm:e2e_request_latency_seconds", "From arrival to the end of the answer.")
        self._queued = self._histogram("vllm:request_queue_time_seconds", "From arrival to the first step.")
        self._prefill = self._histogram("vllm:request_prefill_time_seconds", "From the first step to the first token.")
        self._decode = self._histogram("vllm:request_decode_time_seconds", "From the first token to the end.")
        self._prompt_sizes = self._histogram("vllm:request_prompt_tokens", "Tokens in a prompt.", _TOKENS)
        self._answer_sizes = self._histogram("vllm:request_generation_tokens", "Tokens in an answer.", _TOKENS)
        self._finished = prometheus.Counter(
            "vllm:request_success", "Choices that ended.", [*_LABELS, "finished_reason"], registry=self._registry
        )
        self._responses = prometheus.Counter(
            "tune_responses", "Answers to completion and chat requests.", [*_LABELS, "status"], registry=self._registry
        )
        for reason in ("stop", "length", "abort"):
            self._finished.labels(*self._labels, reason)
        self._board, self._shown = board, self._registry
        if os.environ.get(SHARED_METRICS_VARIABLE):
            self._shown = prometheus.CollectorRegistry()
            MultiProcessCollector(self._shown)  # type: ignore[no-untyped-call]
        self._shown.register(self)

    def text(self) -> bytes:
        return prometheus.generate_latest(self._shown)

    def activity(self) -> Activity:
        board, members = self._board, self._frontend.cores.members
        board["unfinished"] = len(self._frontend.cores.unfinished)
        board["slo_requests"], board["slo_within"] = self.attainment.counts(time.monotonic())
        unfinished, requests, within = map(board.total, ("unfinished", "slo_requests", "slo_within"))
        running = min(sum(each.load.running for each in members), unfinished)
        usage = sum(each.load.used_blocks for each in members) / max(sum(each.info.num_blocks for each in members), 1)
        share, latencies = within / (requests or 1), (self._ttft_s, self._num_ttfts, self._itl_s, self._num_itls)
        return Activity(running, unfinished - running, usage, min(share, 1.0) if requests else None, latencies)

    def collect(self) -> Iterator[Metric]:
        now, cores, gauge, counter = self.activity(), self._frontend.cores, GaugeMetricFamily, CounterMetricFamily
        share = math.nan if now.within_slo is None else now.within_slo
        totals = {name: self._board.highest(name, seen) for name, seen in cores.totals.items()}
        for kind, name, description, value in (
            (gauge, "vllm:num_requests_running", "Choices that have a place in the batch.", now.running),
            (gauge, "vllm:num_requests_waiting", "Choices that wait for one.", now.waiting),
            (gauge, "vllm:kv_cache_usage_perc", "The share of KV blocks in use, from 0 to 1.", now.cache_usage),
            (counter, "vllm:num_preemptions", "Times that a choice gave up its blocks.", totals["preemptions"]),
            (counter, "vllm:spec_decode_num_drafts", "Times that a choice's drafts were verified.", totals["drafts"]),
            (counter, "vllm:spec_decode_num_draft_tokens", "Tokens drafted.", totals["draft_tokens"]),
            (counter, "vllm:spec_decode_num_accepted_tokens", "Drafted tokens accepted.", totals["accepted_tokens"]),
            (counter, "tune_kv_loaded_tokens", "Tokens whose KV came from the store.", totals["loaded_tokens"]),
            (counter, "tune_kv_saved_tokens", "Tokens whose KV was written to it.", totals["saved_tokens"]),
            (gauge, "tune_slo_attainment_ratio", "The share of recent requests within the SLOs' limits.", share),
            (gauge, "tune_engine_up", "How many replicas can take requests.", len(cores.members)),
            (counter, "tune_engine_losses", "Times that a replica was lost.", cores.roster.losses),
        ):
            family = kind(name, description, labels=_LABELS)
            family.add_metric(self._labels, float(value))
            yield family
        failures = counter("tune_kv_transfer_failures", "Transfers that fell short.", labels=[*_LABELS, "cause"])
        for fault in get_args(TransferFault):
            failures.add_metric([*self._labels, fault], totals[fault])
        yield failures
        yield from self._by_replica(cores.members)

    def _by_replica(self, members: list[ReplicaInfo]) -> Iterator[Metric]:
        pools = GaugeMetricFamily("tune_pool_replicas", "A pool's replicas that serve.", labels=["pool", "model_name"])
        for pool in self._frontend.config.pools:
            count = sum(each.role == pool.role and not each.is_draining for each in members)
            pools.add_metric([pool.role, self._labels[1]], count)
        yield pools
        for kind, name, description, figure in _OF_A_REPLICA:
            by_slot = Counter[tuple[int, str]]()  # in an update, the old and the new one count together
            for member in members:
                by_slot[member.slot, member.role] += getattr(member.load, figure)
            family = kind(name, description, labels=["replica", "pool", "model_name"])
            for (slot, role), value in sorted(by_slot.items()):
                family.add_metric([str(slot), role, self._labels[1]], value)
            yield family

    def count_tokens(self, trace: Trace, generation: Generation, new: NewTokens) -> None:
        now, count = time.monotonic(), len(new.token_ids)
        if trace.ttft_s is None:
            trace.ttft_s = now - trace.arrived
            self._ttft.observe(trace.ttft_s)
            self._ttft_s, self._num_ttfts = self._ttft_s + trace.ttft_s, self._num_ttfts + 1
            self._queued.observe(max(0.0, trace.ttft_s - new.prefill_s))
            self._prefill.observe(new.prefill_s)
        if (before := trace.latest.get(new.request_id)) is not None:
            self._itl.observe(gap_s := now - before)
            trace.longest_itl_s, trace.itl_sum_s = max(trace.longest_itl_s, gap_s), trace.itl_sum_s + gap_s
            trace.itl_tokens += count
            self._itl_s, self._num_itls = self._itl_s + gap_s, self._num_itls + 1
        elif new.request_id == generation.first_request_id:
            self._count_prompt(trace, len(generation.prompt_token_ids), new.num_cached_tokens)
        trace.latest[new.request_id] = now
        trace.completion_tokens += count
        self._generated.inc(count)

    def count_ending(self, generation: Generation) -> None:
        for choice in generation.choices:
            if not generation.error:
                self._finished.labels(*self._labels, choice.finish_reason or "abort").inc()
                self._answer_sizes.observe(len(choice.token_ids))

    def count_response(self, trace: Trace) -> None:
        self._responses.labels(*self._labels, str(trace.status)).inc()
        self.attainment.count(trace, time.monotonic())
        if trace.status == 200 and trace.ttft_s is not None:
            self._e2e.observe(trace.e2e_s)
            self._decode.observe(trace.e2e_s - trace.ttft_s)

    def _count_prompt(self, trace: Trace, length: int, cached: int) -> None:
        trace.prompt_tokens += length
        self._prompt.inc(length)
        self._prompt_sizes.observe(length)
        if self._frontend.config.cache.prefix_caching:
            self._queries.inc(length)
            self._hits.inc(cached)

    def _counter(self, name: str, description: str) -> prometheus.Counter:
        return prometheus.Counter(name, description, _LABELS, registry=self._registry).labels(*self._labels)

    def _histogram(self, name: str, description: str, buckets: Any = _SECONDS) -> prometheus.Histogram:
        family = prometheus.Histogram(name, description, _LABELS, registry=self._registry, buckets=buckets)
        return family.labels(*self._labels)
