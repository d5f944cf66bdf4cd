"""Has the engine answer prompts, and keeps the hidden states that it passes through."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tune.engine.config.schema import EngineConfig
from tune.engine.core.loop import Core
from tune.engine.core.request import Request
from tune.engine.errors import ConfigError, RequestError
from tune.engine.executor.inline import InlineExecutor
from tune.engine.frontend.inputs.processor import InputProcessor
from tune.engine.frontend.params.sampling_params import SamplingParams
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.protocol import NewRequest
from tune.engine.worker.startup import start_worker
from tune.kernels import host
from tune.tuner.workload.sample import Sample

# Sampling varies the answers to a prompt. The heads learn the model's whole distribution, whatever was drawn.
_TEMPERATURE, _MAX_TOKENS = 0.8, 192
_SHORTEST_ANSWER = 4


@dataclass(frozen=True)
class Answer:
    prompt: int  # its number in the file
    token_ids: Tensor  # [positions + 1]
    states: Tensor  # bfloat16 [positions, the final state and then the taps, width]
    first: int  # the position whose next token begins the answer


class Answerer:
    def __init__(self, config: EngineConfig, folder: Path, taps: Sequence[int]) -> None:
        """The prefix cache is off, since a hit has no hidden states. One worker holds the whole model."""
        plain = EngineConfig(model=config.model, device=config.device, scheduler=config.scheduler)
        config = EngineConfig.of(plain, {"prefix_caching": False, "cache_memory": config.cache.memory})
        worker = start_worker(config, folder, lambda _: None, taps)
        self._runner = worker.runner
        self._core = Core(config, InlineExecutor(worker, async_scheduling=False))
        self._intake = InputProcessor(config, self._runner.info, Tokenizer(config.model, folder))
        self.place = self._runner.device.place

    def answer(self, samples: Iterator[Sample], seed: int, end: float, tell: Callable[[str], None]) -> list[Answer]:
        """Goes on until the time or a quarter of the memory is used up. Unfinished answers count too."""
        core, requests, room_bytes = self._core, self._requests(samples, seed), host.available_memory_bytes() // 4
        states, tokens = dict[Request, list[Tensor]](), 0
        while time.monotonic() < end and room_bytes > 0:
            # A few join at each step, so that a short budget is not spent on prompts alone.
            if len(core.scheduler.requests) == len(core.scheduler.running) < core.scheduler.limits.max_num_seqs:
                core.handle(next(requests))
            tokens += len(core.step())
            counts = [len(chunk.token_ids) for _, chunk in core.committed]
            rows = torch.stack([each[: sum(counts)] for each in self._runner.states], 1).to("cpu", torch.bfloat16)
            for (request, chunk), own in zip(core.committed, rows.split(counts), strict=True):
                states[request] = states.get(request, []) if chunk.start else []  # it may have been preempted
                states[request].append(own)
            room_bytes -= 2 * rows.nbytes  # they are copied once more
            tell(f"{len(states):,} answers, {tokens:,} tokens")
        answers = (_answer(request, torch.cat(parts)) for request, parts in states.items() if parts)
        return [each for each in answers if len(each.states) - each.first >= _SHORTEST_ANSWER]

    def _requests(self, samples: Iterator[Sample], seed: int) -> Iterator[NewRequest]:
        numbers, refused = dict[str, int](), 0
        for index, sample in enumerate(samples):
            params = SamplingParams(temperature=_TEMPERATURE, seed=seed << 32 | index, max_tokens=None)
            prompt = {"messages" if isinstance(sample.content, list) else "prompt": sample.content}
            try:
                request = self._intake.prepare(prompt, params).task.request
            except RequestError as error:
                if (refused := refused + 1) == 100:
                    raise ConfigError(f"the model takes none of the prompts: {error}") from None
                continue
            request.request_id = f"{numbers.setdefault(str(sample.content), len(numbers))} {index}"
            request.max_tokens, refused = min(request.max_tokens, _MAX_TOKENS), 0
            yield request


def _answer(request: Request, states: Tensor) -> Answer:
    states, prompt = states[: len(request.tokens) - 1], int(request.spec.request_id.split()[0])
    return Answer(
        prompt, torch.tensor(request.tokens[: len(states) + 1]), states, len(request.spec.prompt_token_ids) - 1
    )
