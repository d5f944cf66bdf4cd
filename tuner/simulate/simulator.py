"""The simulator: the real core on a virtual clock, with a cost model in place of its executor.

It returns the load client's own records, so metrics and verdicts are the same code for real and simulated runs.
"""

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from tune.engine.config.cache_memory import cache_bytes_on_cpu, cache_bytes_on_gpu
from tune.engine.config.schema import EngineConfig
from tune.engine.core.loop import Core
from tune.engine.core.policy import FixedBudgetPolicy
from tune.engine.kv_cache.groups import CacheGroups
from tune.engine.protocol import EngineInfo
from tune.engine.steps import LogitsEdits, Step, StepResult, StepWork
from tune.tuner.bench.client import Result
from tune.tuner.recipe.external import PARAM_PREFIX
from tune.tuner.simulate import vllm
from tune.tuner.simulate.calibration import Calibration
from tune.tuner.simulate.client import SimulatedClient
from tune.tuner.simulate.cost_model import StepTimer
from tune.tuner.simulate.drafting import Drafting
from tune.tuner.simulate.fleet_simulator import DUMMY_RESULTS, SimulatedFleet, SimulatedHardware
from tune.tuner.workload.sample import Sample

_PACE_SLOTS_PER_REQUEST = 17  # how far apart in the pace successive requests start, if they find the engine idle


def is_simulated(knob: str) -> bool:
    """Whether the simulator runs the knob's effect. Any other changes step times, so each value needs a calibration."""
    return knob.startswith(("scheduler.", "cache.", "speculative.", PARAM_PREFIX)) and knob != "cache.dtype"


def simulate(
    calibration: Calibration,
    config: EngineConfig,
    samples: Iterable[Sample],
    arrivals: Sequence[float],
    seed: int = 0,
    slowness: float = 1.0,
    *,
    finishes_conversations: bool = False,
    drafting: Drafting | None = None,
) -> list[Result]:
    """Returns what the load client would have seen. `slowness` multiplies the time of every step.

    The samples, the arrivals and `finishes_conversations` are those of a Schedule. A single engine speculates as
    `drafting` says, if that is given.
    """
    conversations = list(zip(arrivals, samples, strict=False))
    client = SimulatedClient(conversations, calibration.request_s, finishes_conversations)
    may_share_prefixes = any(each.block_len or each.content or each.later_turns for _, each in conversations)
    if not config.connector and not may_share_prefixes:
        config = EngineConfig.of(config, {"prefix_caching": False})  # there is nothing to find, so save the hashing
    if config.connector or len(config.slots) > 1:
        _run_on_a_fleet(calibration, config, client, seed, slowness)
    else:
        _run_on_one_core(calibration, config, client, seed, slowness, drafting)
    return client.results


class _SimulatedExecutor:
    """An executor that computes nothing, and moves its clock on by each step's time."""

    depth = 1
    stages = 1

    def __init__(self, info: EngineInfo, calibration: Calibration, seed: int, slowness: float) -> None:
        self.info = info
        self.now = 0.0
        self._cost = calibration.cost
        self._slowness = slowness
        self._first_slot = random.Random(seed).getrandbits(32)
        self._time_of = self._cost.timer(self._first_slot)

    def idle_until(self, now: float, request_number: int) -> None:
        """Skips to a request's arrival. It meets the same part of the pace at any rate and with any settings."""
        self.now = now
        self._time_of = self._cost.timer(self._first_slot + request_number * _PACE_SLOTS_PER_REQUEST)

    def forward(self, step: Step, overlap: bool) -> None:
        self.now += self._time_of(StepWork.of(step, self.info.groups)) * self._slowness

    def sample(self, step: Step, edits: Mapping[int, LogitsEdits]) -> Callable[[], StepResult]:
        return lambda: [DUMMY_RESULTS[chunk.num_logits] for chunk in step.chunks]


def _run_on_one_core(
    calibration: Calibration,
    config: EngineConfig,
    client: SimulatedClient,
    seed: int,
    slowness: float,
    drafting: Drafting | None,
) -> None:
    """A search runs this thousands of times, so it does without a fleet's events and routing."""
    slowness *= drafting.slowness if drafting else 1.0
    executor = _SimulatedExecutor(_info_with_cache_of(config, calibration), calibration, seed, slowness)
    core = Core(config, executor, drafting.speculation(config.speculative.most_drafts, seed) if drafting else None)
    if calibration.info.backend == vllm.BACKEND:
        core.scheduler.policy = FixedBudgetPolicy(core.scheduler, lets_shorter_pass=False)
    max_open = config.most_open_answers
    while client.next_entry < math.inf or core.has_work:
        if not core.has_work and client.next_entry > executor.now:
            executor.idle_until(client.next_entry, len(client.results))
            core.tell_time(executor.now)
        while client.next_entry <= executor.now:
            if request := client.send_next(core.info, has_room=len(core.scheduler.requests) < max_open):
                core.handle(request)
        for new in core.step():
            client.receive(executor.now, new)
        core.tell_time(executor.now)


def _run_on_a_fleet(
    calibration: Calibration, config: EngineConfig, client: SimulatedClient, seed: int, slowness: float
) -> None:
    def timer(replica_number: int) -> StepTimer:
        time_of = calibration.cost.timer(random.Random(seed + replica_number).getrandbits(32))
        return lambda work: time_of(work) * slowness

    info = _info_with_cache_of(config, calibration)
    fleet = SimulatedFleet(config, SimulatedHardware(info, timer), client.receive, seed)
    max_open = config.most_open_answers
    while (moment := min(client.next_entry, fleet.next_event_at)) < math.inf:
        fleet.run_until(moment)  # in which an answer may end, and its conversation go on
        if client.next_entry <= moment:
            request = client.send_next(info, has_room=len(fleet.unfinished) < max_open)
            if request:
                fleet.send(request)


def _info_with_cache_of(config: EngineConfig, calibration: Calibration) -> EngineInfo:
    """Returns what the calibrated engine would report, had it been started with this config's cache."""
    info, cache = calibration.info, config.cache
    if info.backend == vllm.BACKEND:  # whose cache is not searched
        return info
    groups = info.groups
    block_bytes = info.cache_bytes // info.num_blocks
    if groups.num_paged:  # or else a block is a whole recurrent state, whatever the block size
        block_bytes = block_bytes // info.block_size * cache.block_size
        if groups.state:
            pages = math.ceil(groups.state.pages * info.block_size / cache.block_size)
            groups = CacheGroups((*groups.kinds[:-1], replace(groups.state, pages=pages)))
    if info.gpu:
        num_blocks = max(cache_bytes_on_gpu(cache.memory, info.gpu), 0) // block_bytes
    else:
        num_blocks = cache_bytes_on_cpu(cache.memory, calibration.available_bytes) // block_bytes
    # If the calibrated cache was what limited the context, the model's own limit is not known.
    was_limited_by_cache = info.groups.blocks_for(info.max_model_len + 1, info.block_size) > info.num_blocks
    model_limit = 1 << 31 if was_limited_by_cache else info.max_model_len
    max_model_len = groups.longest(num_blocks, cache.block_size, model_limit)
    return replace(info, groups=groups, num_blocks=num_blocks, block_size=cache.block_size, max_model_len=max_model_len)
