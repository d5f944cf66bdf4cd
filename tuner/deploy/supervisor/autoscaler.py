"""Decides the sizes of the pools from their load. It has no socket or clock, so a simulation can drive it."""

import math
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tune.engine.config.knobs import parse_duration_s
from tune.engine.config.pools import Pool, Role
from tune.engine.protocol import EngineLoad
from tune.tuner.recipe.schema import Recipe

# A pool shrinks only to where it would be at this share of its targets, or at the second for a pool that is over.
_SLACK, _SLACK_TO_GIVE = 0.6, 0.85
_MOST_GROWTH, _MOST_SHRINKAGE = 0.5, 0.25  # at once
_MOST_PATIENCE = 8
_CLEARING_SPANS = 8  # of up_after, within which a backlog counts as gone


class PoolState(NamedTuple):
    loads: Sequence[EngineLoad]  # of the replicas that serve
    num_blocks: int  # of one
    starting: int = 0
    draining: int = 0
    broken: int = 0  # they keep their slots, and may or may not come back


class Latencies(NamedTuple):
    """Since the last decision."""

    ttft_s: float = 0.0
    num_ttfts: int = 0
    itl_s: float = 0.0
    num_itls: int = 0


class _Moment(NamedTuple):
    at: float
    need: float  # the replicas that would be just at the targets of load
    prefilling: int  # replicas
    decoding: int  # requests
    latencies: Latencies


@dataclass
class _History:
    """Since the pool last changed."""

    since: float
    moments: deque[_Moment] = field(default_factory=deque)
    patience: int = 1  # multiplies down_after
    shrunk_at: float = -math.inf

    def last(self, now: float, span_s: float) -> list[_Moment]:
        """Returns nothing until it reaches back that far."""
        return [each for each in self.moments if each.at >= now - span_s] if self.since <= now - span_s else []


class Autoscaler:
    """A pool that has to grow soon after it shrank waits twice as long before it shrinks again."""

    def __init__(self, recipe: Recipe, now: float) -> None:
        settings, self._pools, self._num_slots = recipe.autoscaling, recipe.pools, len(recipe.slots)
        self._waiting_tokens, self._usage = settings.waiting_tokens, settings.usage
        self._max_num_seqs, self._ttft_s, self._itl_s = recipe.scheduler.max_num_seqs, *_targets_s(recipe)
        self._up_s, self._down_s = parse_duration_s(settings.up_after), parse_duration_s(settings.down_after)
        self.tick_s = min(self._up_s, self._down_s, 10) / 10
        self._histories = {pool.role: _History(now) for pool in self._pools}

    def decide(self, now: float, states: Mapping[Role, PoolState], latencies: Latencies) -> dict[Role, int]:
        """Call it every `tick_s`. Returns how many replicas to add to a pool, or if negative to drain."""
        if len(self._pools) > 1 and any(load.waiting for load in states["decode"].loads):
            latencies = latencies._replace(ttft_s=0.0, num_ttfts=0)  # more prefill replicas would not help
        for pool in self._pools:
            self._note(now, pool, states[pool.role], latencies)
        wishes = {pool.role: self._growth(now, pool, states[pool.role]) for pool in self._pools}
        free = self._num_slots - sum(
            len(each.loads) + each.starting + each.draining + each.broken for each in states.values()
        )
        is_short = not free and any(wishes.values()) and not any(each.draining for each in states.values())
        changes = {}
        for pool in self._pools:
            size, wish = len(states[pool.role].loads), wishes[pool.role]
            if change := min(wish, free) if wish else -self._shrinkage(now, pool, size, is_short):
                changes[pool.role], free = change, free - max(change, 0)
                self._remember(now, self._histories[pool.role], change)
        return changes

    def _note(self, now: float, pool: Pool, state: PoolState, latencies: Latencies) -> None:
        history, loads, needs = self._histories[pool.role], state.loads, list[float]()
        if state.starting or not loads:
            history.since, history.moments = now, deque()
            return
        prefilling = decoding = 0
        if pool is self._pools[-1]:
            needs.append(sum(load.waiting_tokens for load in loads) / self._waiting_tokens)
            prefilling = sum(bool(load.waiting_tokens or (pool.role == "prefill" and load.running)) for load in loads)
        if pool.role == "decode":
            decoding = sum(load.running + load.waiting for load in loads)
            used = sum(load.used_blocks for load in loads) / state.num_blocks
            needs += (decoding / self._max_num_seqs / self._usage, used / self._usage)
        history.moments.append(_Moment(now, max(needs), prefilling, decoding, latencies))
        while history.moments[0].at < now - max(self._up_s, history.patience * self._down_s):
            history.moments.popleft()

    def _growth(self, now: float, pool: Pool, state: PoolState) -> int:
        """By the median, which one burst does not move. A backlog that is clearing fast needs no more replicas."""
        if not (moments := self._histories[pool.role].last(now, self._up_s)):
            return 0
        size, needs, half = len(state.loads), [each.need for each in moments], len(moments) // 2
        need = max(statistics.median(needs), self._need_for_latency(moments, size))
        earlier, later = statistics.fmean(needs[: half or 1]), statistics.fmean(needs[half:])
        if earlier > size > later - _CLEARING_SPANS * 2 * (earlier - later):
            return 0
        return max(min(math.ceil(need) - size, math.ceil(_MOST_GROWTH * size), pool.max - size - state.broken), 0)

    def _shrinkage(self, now: float, pool: Pool, size: int, other_is_short: bool) -> int:
        history = self._histories[pool.role]
        spans_s = [self._up_s] if other_is_short else [self._up_s, history.patience * self._down_s]
        if not all(windows := [history.last(now, span_s) for span_s in spans_s]):
            return 0
        need = max(
            max(
                statistics.fmean(each.need for each in moments),
                statistics.fmean(each.prefilling for each in moments),  # a queue shows only once it is too late
                self._need_for_latency(moments, size),
            )
            for moments in windows
        )
        enough = math.ceil(need / (_SLACK_TO_GIVE if other_is_short else _SLACK))
        return max(min(size - enough, math.ceil(_MOST_SHRINKAGE * size), size - pool.min), 0)

    def _need_for_latency(self, moments: list[_Moment], size: int) -> float:
        """A latency counts only where requests get in each other's way. Otherwise no replica could lower it."""
        total = Latencies(*map(sum, zip(*(each.latencies for each in moments), strict=True)))
        ratios = [0.0]
        if total.num_ttfts and statistics.fmean(each.prefilling for each in moments) > size / 2:
            ratios.append(total.ttft_s / total.num_ttfts / self._ttft_s)
        if total.num_itls and statistics.fmean(each.decoding for each in moments) > size:
            ratios.append(total.itl_s / total.num_itls / self._itl_s)
        return size * max(ratios)

    def _remember(self, now: float, history: _History, change: int) -> None:
        if change < 0:
            history.shrunk_at = now
        elif now - history.shrunk_at < 2 * history.patience * self._down_s:
            history.patience, history.shrunk_at = min(2 * history.patience, _MOST_PATIENCE), -math.inf
        elif history.shrunk_at > -math.inf:
            history.patience = 1
        history.since, history.moments = now, deque()


def _targets_s(recipe: Recipe) -> tuple[float, float]:
    def target_s(given: str | None, *metrics: str) -> float:
        limits_s = [slo.limit_s / 2 for slo in recipe.slos if slo.metric in metrics]
        return parse_duration_s(given) if given else min(limits_s, default=math.inf)

    return target_s(recipe.autoscaling.ttft, "ttft"), target_s(recipe.autoscaling.itl, "itl", "tpot")
