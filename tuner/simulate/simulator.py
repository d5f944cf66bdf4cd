"""The simulator: the real core on a virtual clock, with a cost model in place of its executor.

It returns the load client's own records, so metrics and verdicts are the same code for real and simulated runs.
"""

import functools
import random
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from tune.engine.config.cache_memory import cache_bytes_on_cpu, cache_bytes_on_gpu
from tune.engine.config.schema import EngineConfig
from tune.engine.core.loop import Core
from tune.engine.protocol import EngineInfo, LogitsEdits, NewRequest, NewTokens, Step, StepResult, StepWork
from tune.tuner.bench.client import Result
from tune.tuner.simulate.calibration import Calibration
from tune.tuner.simulate.cost_model import StepTimer
from tune.tuner.simulate.fleet_simulator import DUMMY_RESULTS, SimulatedFleet, SimulatedHardware
from tune.tuner.workload.sample import Sample

_CHARACTERS_PER_TOKEN = 4
_PACE_SLOTS_PER_REQUEST = 17  # how far apart in the pace successive requests start, if they find the engine idle


def is_simulated(knob: str) -> bool:
    """Whether the simulator runs the knob's effect. Any other changes step times, so each value needs a calibration."""
    return knob.startswith(("scheduler.", "cache.")) and knob != "cache.dtype"


def simulate(
    calibration: Calibration,
    config: EngineConfig,
    samples: Iterable[Sample],
    arrivals: Sequence[float],
    seed: int = 0,
    slowness: float = 1.0,
) -> list[Result]:
    """Returns what the load client would have seen. `slowness` multiplies the time of every step."""
    results = [Result(due=due, sent=due, sample=sample) for due, sample in zip(arrivals, samples, strict=False)]
    # The API server takes in one request at a time, and only then does the engine get it.
    entry_times = []
    free_at = 0.0
    for due in arrivals:
        free_at = max(free_at, due) + calibration.request_s
        entry_times.append(free_at)
    may_share_prefixes = any(each.sample and (each.sample.block_len or each.sample.content) for each in results)
    if not config.connector and not may_share_prefixes:
        config = EngineConfig.of(config, {"prefix_caching": False})  # there is nothing to find, so save the hashing
    run = _run_on_a_fleet if config.connector or len(config.slots) > 1 else _run_on_one_core
    run(calibration, config, results, entry_times, seed, slowness)
    return results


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
    results: list[Result],
    entry_times: list[float],
    seed: int,
    slowness: float,
) -> None:
    """Fills in the results. A search runs this thousands of times, so it does without a fleet's events and routing."""
    executor = _SimulatedExecutor(_info_with_cache_of(config, calibration), calibration, seed, slowness)
    core = Core(config, executor)
    max_open = config.most_open_answers
    number = 0  # of the next request to arrive
    while number < len(results) or core.has_work:
        if not core.has_work and entry_times[number] > executor.now:
            executor.idle_until(entry_times[number], number)
        while number < len(results) and entry_times[number] <= executor.now:
            request = _admit(results[number], number, core.info, has_room=len(core.scheduler.requests) < max_open)
            if request:
                core.handle(request)
            number += 1
        for new in core.step():
            _record_tokens(results, executor.now, new)


def _run_on_a_fleet(
    calibration: Calibration,
    config: EngineConfig,
    results: list[Result],
    entry_times: list[float],
    seed: int,
    slowness: float,
) -> None:
    def timer(replica_number: int) -> StepTimer:
        time_of = calibration.cost.timer(random.Random(seed + replica_number).getrandbits(32))
        return lambda work: time_of(work) * slowness

    info = _info_with_cache_of(config, calibration)
    fleet = SimulatedFleet(config, SimulatedHardware(info, timer), functools.partial(_record_tokens, results), seed)
    max_open = config.most_open_answers
    for number, (result, entry_time) in enumerate(zip(results, entry_times, strict=False)):
        fleet.run_until(entry_time)
        request = _admit(result, number, info, has_room=len(fleet.unfinished) < max_open)
        if request:
            fleet.send(request)
    fleet.run_until()


def _admit(result: Result, number: int, info: EngineInfo, has_room: bool) -> NewRequest | None:
    """Does the API server's part: returns the request for the engine, or marks the result as refused."""
    sample = result.sample
    assert sample
    if not has_room or sample.input_len + sample.output_len > info.max_model_len:
        result.error = "refused"
        result.ended = result.due
        return None
    result.input_tokens = sample.input_len
    result.output_tokens = sample.output_len
    return NewRequest(
        request_id=str(number),
        prompt_token_ids=_made_up_prompt(sample, number),
        max_tokens=sample.output_len,
        cache_salt=str(sample.repeat),
    )


def _record_tokens(results: list[Result], now: float, new: NewTokens) -> None:
    result = results[int(new.request_id)]
    result.chunks.append(now)
    result.ended = now
    result.cached_tokens = new.num_cached_tokens


def _made_up_prompt(sample: Sample, number: int) -> list[int]:
    """Returns tokens that begin like another request's wherever the real ones would. The rest are its own."""
    tokens = []
    if sample.content is not None:
        text = str(sample.content).encode(errors="replace")
        tokens = [
            hash(text[at : at + _CHARACTERS_PER_TOKEN]) >> 33 for at in range(0, len(text), _CHARACTERS_PER_TOKEN)
        ]
    for index, prefix_id in enumerate(sample.prefix_ids, 1):
        tokens += [zlib.crc32(str(prefix_id).encode()) >> 1] * (round(index * sample.block_len) - len(tokens))
    return tokens[: sample.input_len] + [-1 - number] * (sample.input_len - len(tokens))


def _info_with_cache_of(config: EngineConfig, calibration: Calibration) -> EngineInfo:
    """Returns what the calibrated engine would report, had it been started with this config's cache."""
    info, cache = calibration.info, config.cache
    block_bytes = info.cache_bytes // (info.num_blocks * info.block_size) * cache.block_size
    if info.gpu:
        num_blocks = max(cache_bytes_on_gpu(cache.memory, info.gpu), 0) // block_bytes
    else:
        num_blocks = cache_bytes_on_cpu(cache.memory, calibration.available_bytes) // block_bytes
    # If the calibrated cache was what limited the context, the model's own limit is not known.
    was_limited_by_cache = info.groups.blocks_for(info.max_model_len + 1, info.block_size) > info.num_blocks
    model_limit = 1 << 31 if was_limited_by_cache else info.max_model_len
    max_model_len = info.groups.longest(num_blocks, cache.block_size, model_limit)
    return replace(info, num_blocks=num_blocks, block_size=cache.block_size, max_model_len=max_model_len)
