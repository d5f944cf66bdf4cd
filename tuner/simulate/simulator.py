"""The real core on a virtual clock, with a cost model in place of its executor."""

import functools
import itertools
import random
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec.structs import replace

from tune.engine.config.schema import EngineConfig
from tune.engine.core.loop import Core
from tune.engine.kv_cache.memory import cache_bytes_on_cpu, cache_bytes_on_gpu
from tune.engine.protocol import EngineInfo, LogitsEdits, NewRequest, NewTokens, Step, StepResult, StepWork
from tune.tuner.bench.client import Result
from tune.tuner.simulate.calibration import Calibration
from tune.tuner.simulate.fleet_simulator import DRAWS, Machine, SimulatedFleet, Timer
from tune.tuner.workload.sample import Sample

_CHARACTERS_PER_TOKEN = 4
_SLOTS_APART = 17


def is_simulated(knob: str) -> bool:
    """Any other knob changes the time of a step, and needs a calibration for each of its values."""
    return knob.startswith(("scheduler.", "cache."))


class _TimedExecutor:
    depth = stages = 1

    def __init__(self, info: EngineInfo, calibration: Calibration, seed: int, slowness: float) -> None:
        self.info, self.now = info, 0.0
        self._cost, self._slowness, self._first_slot = calibration.cost, slowness, random.Random(seed).getrandbits(32)
        self._time_of = self._cost.timer(self._first_slot)

    def wake(self, now: float, number: int) -> None:
        """A request that finds the engine idle meets the same pace at any rate and with any settings."""
        self.now, self._time_of = now, self._cost.timer(self._first_slot + number * _SLOTS_APART)

    def forward(self, step: Step, overlap: bool) -> None:
        self.now += self._time_of(StepWork.of(step, self.info.groups)) * self._slowness

    def sample(self, step: Step, steers: Mapping[int, LogitsEdits]) -> Callable[[], StepResult]:
        return lambda: [DRAWS[chunk.num_logits] for chunk in step.chunks]


def simulate(
    calibration: Calibration,
    config: EngineConfig,
    samples: Iterable[Sample],
    arrivals: Sequence[float],
    seed: int = 0,
    slowness: float = 1.0,
) -> list[Result]:
    """Returns what the load client would have seen. `slowness` multiplies the time of every step."""
    requests = [Result(due, due, sample=sample) for due, sample in zip(arrivals, samples, strict=False)]
    # The API server takes in one request at a time.
    entries = list(
        itertools.accumulate(arrivals, lambda free, due: max(free, due) + calibration.request_s, initial=0.0)
    )[1:]
    if not config.connector and not any(r.sample and (r.sample.block_len or r.sample.content) for r in requests):
        config = EngineConfig.of(config, {"prefix_caching": False})  # there is nothing to find, so save the hashing
    run = _on_a_fleet if config.connector or len(config.slots) > 1 else _on_one_core
    run(calibration, config, requests, entries, seed, slowness)
    return requests


def _on_one_core(
    calibration: Calibration,
    config: EngineConfig,
    requests: list[Result],
    entries: list[float],
    seed: int,
    slowness: float,
) -> None:
    """A search runs this thousands of times, so it does without a fleet's events and routing."""
    executor = _TimedExecutor(_info_with(calibration, config), calibration, seed, slowness)
    core, room, entered = Core(config, executor), config.most_open_answers, 0
    while entered < len(requests) or core.has_work:
        if not core.has_work and entries[entered] > executor.now:
            executor.wake(entries[entered], entered)
        while entered < len(requests) and entries[entered] <= executor.now:
            if request := _entering(core.info, room - len(core.scheduler.requests), entered, requests[entered]):
                core.handle(request)
            entered += 1
        for new in core.step():
            _record(requests, executor.now, new)


def _on_a_fleet(
    calibration: Calibration,
    config: EngineConfig,
    requests: list[Result],
    entries: list[float],
    seed: int,
    slowness: float,
) -> None:
    def timer(number: int) -> Timer:
        time_of = calibration.cost.timer(random.Random(seed + number).getrandbits(32))
        return lambda work: time_of(work) * slowness

    machine, room = Machine(_info_with(calibration, config), timer), config.most_open_answers
    fleet = SimulatedFleet(config, machine, functools.partial(_record, requests), seed)
    for number, (result, at) in enumerate(zip(requests, entries, strict=False)):
        fleet.run_until(at)
        if request := _entering(machine.info, room - len(fleet.unfinished), number, result):
            fleet.send(request)
    fleet.run_until()


def _entering(info: EngineInfo, room: int, number: int, result: Result) -> NewRequest | None:
    sample = result.sample
    assert sample
    if room <= 0 or sample.input_len + sample.output_len > info.max_model_len:
        result.error, result.ended = "refused", result.due
        return None
    result.input_tokens, result.output_tokens = sample.input_len, sample.output_len
    return NewRequest(str(number), _tokens(sample, number), sample.output_len, cache_salt=str(sample.repeat))


def _record(requests: list[Result], now: float, new: NewTokens) -> None:
    result = requests[int(new.request_id)]
    result.chunks.append(now)
    result.ended, result.cached_tokens = now, new.num_cached_tokens


def _tokens(sample: Sample, number: int) -> list[int]:
    """Makes up tokens that begin like another request's wherever the real ones would."""
    tokens = []
    if sample.content is not None:
        text = str(sample.content).encode(errors="replace")
        tokens = [
            hash(text[at : at + _CHARACTERS_PER_TOKEN]) >> 33 for at in range(0, len(text), _CHARACTERS_PER_TOKEN)
        ]
    for index, prefix_id in enumerate(sample.prefix_ids, 1):
        tokens += [zlib.crc32(str(prefix_id).encode()) >> 1] * (round(index * sample.block_len) - len(tokens))
    return tokens[: sample.input_len] + [-1 - number] * (sample.input_len - len(tokens))


def _info_with(calibration: Calibration, config: EngineConfig) -> EngineInfo:
    """Returns what an engine with another cache would report."""
    info, cache = calibration.info, config.cache
    block_bytes = info.cache_bytes // (info.num_blocks * info.block_size) * cache.block_size
    if info.gpu:
        num_blocks = max(cache_bytes_on_gpu(cache.memory, info.gpu), 0) // block_bytes
    else:
        num_blocks = cache_bytes_on_cpu(cache.memory, calibration.available_bytes) // block_bytes
    is_the_models = info.groups.blocks_for(info.max_model_len + 1, info.block_size) <= info.num_blocks
    longest = info.groups.longest(num_blocks, cache.block_size, info.max_model_len if is_the_models else 1 << 31)
    return replace(info, num_blocks=num_blocks, block_size=cache.block_size, max_model_len=longest)
