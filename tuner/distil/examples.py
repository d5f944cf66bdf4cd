"""Makes the training data: the engine answers prompts, and the hidden states of its forward passes are kept."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tune.engine.config.schema import DeviceConfig, EngineConfig
from tune.engine.core.loop import Core
from tune.engine.core.request import Request
from tune.engine.errors import ConfigError, RequestError
from tune.engine.executor.inline import InlineExecutor
from tune.engine.frontend.inputs.processor import InputProcessor
from tune.engine.frontend.params.sampling_params import SamplingParams
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.protocol import NewRequest
from tune.engine.worker.start.startup import start_worker
from tune.kernels import host
from tune.tuner.workload.sample import Sample

# Sampling varies the answers to one prompt. The heads learn the model's whole distribution, whatever was sampled.
_TEMPERATURE = 0.8
_MAX_ANSWER_TOKENS = 192
_MIN_ANSWER_TOKENS = 4
_MEMORY_SHARE = 0.25  # of the available memory, for hidden states
_MAX_REFUSALS_IN_A_ROW = 100


@dataclass(frozen=True, kw_only=True)
class TrainingExample:
    """A prompt and the model's answer to it, with the model's hidden states at each position."""

    prompt_index: int  # equal for all answers to one prompt
    token_ids: Tensor  # [positions + 1]
    states: Tensor  # bfloat16 [positions, the final state and then each tapped layer's, hidden size]
    answer_start: int  # the position whose next token begins the answer

    @property
    def num_positions(self) -> int:
        return len(self.states)

    @property
    def num_answer_tokens(self) -> int:
        return self.num_positions - self.answer_start


class ExampleGenerator:
    """An engine in this process that keeps its hidden states: the final ones, and those of the layers in `taps`."""

    def __init__(self, config: EngineConfig, folder: Path, taps: Sequence[int]) -> None:
        # One worker holds the whole model. The prefix cache is off, since a hit computes no hidden states.
        scheduler = config.scheduler.model_copy(update={"policy": "fcfs", "shed": False})  # nobody waits for these
        single_worker = EngineConfig(model=config.model, device=config.device, scheduler=scheduler)
        config = EngineConfig.of(single_worker, {"prefix_caching": False, "cache_memory": config.cache.memory})
        worker = start_worker(config, folder, lambda _: None, taps)
        self._runner = worker.runner
        self._runner.keeps_all_states = True
        self._core = Core(config, InlineExecutor(worker, DeviceConfig(async_scheduling=False)))
        self._input_processor = InputProcessor(config, self._runner.info, Tokenizer(config.model, folder))
        self._prompt_index_of_request: dict[str, int] = {}
        self.device = self._runner.device.place

    def generate(
        self, samples: Iterator[Sample], seed: int, deadline: float, on_progress: Callable[[str], None]
    ) -> list[TrainingExample]:
        """Answers prompts until the deadline, or until their states fill their share of the memory.

        Answers that are unfinished by then are used too.
        """
        requests = self._requests(samples, seed)
        free_bytes = host.available_memory_bytes() * _MEMORY_SHARE
        states: dict[Request, list[Tensor]] = {}  # one tensor for each step
        num_tokens = 0
        while time.monotonic() < deadline and free_bytes > 0:
            # One request joins at each step, so that a short budget is not spent on prefill alone.
            if self._can_start_a_request():
                self._core.handle(next(requests))
            num_tokens += len(self._core.step())
            kept_bytes = self._keep_states_of_last_step(states)
            free_bytes -= 2 * kept_bytes  # joining them below copies them
            on_progress(f"{len(states):,} answers, {num_tokens:,} tokens")
        examples = (self._example(request, torch.cat(parts)) for request, parts in states.items())
        return [example for example in examples if example.num_answer_tokens >= _MIN_ANSWER_TOKENS]

    def _can_start_a_request(self) -> bool:
        scheduler = self._core.scheduler
        none_waits = len(scheduler.requests) == len(scheduler.running)
        return none_waits and len(scheduler.running) < scheduler.limits.max_num_seqs

    def _keep_states_of_last_step(self, states: dict[Request, list[Tensor]]) -> int:
        """Appends each request's new hidden states to `states`. Returns their size in bytes."""
        batch = self._core.committed
        counts = [len(chunk.token_ids) for _, chunk in batch]
        rows = torch.stack([each[: sum(counts)] for each in self._runner.states], 1).to("cpu", torch.bfloat16)
        for (request, chunk), own_rows in zip(batch, rows.split(counts), strict=True):
            if chunk.start == 0:  # it is new, or it was preempted and starts over
                states[request] = []
            states[request].append(own_rows)
        return rows.nbytes

    def _requests(self, samples: Iterator[Sample], seed: int) -> Iterator[NewRequest]:
        """Yields a request for each sample, and skips those that the model refuses."""
        prompt_indices: dict[str, int] = {}
        num_refusals = 0
        for index, sample in enumerate(samples):
            params = SamplingParams(temperature=_TEMPERATURE, seed=seed << 32 | index, max_tokens=None)
            prompt = {"messages" if isinstance(sample.content, list) else "prompt": sample.content}
            try:
                request = self._input_processor.prepare(prompt, params).input.request
            except RequestError as error:
                num_refusals += 1
                if num_refusals == _MAX_REFUSALS_IN_A_ROW:
                    raise ConfigError(f"the model takes none of the prompts: {error}") from None
                continue
            num_refusals = 0
            request.request_id = str(index)
            request.max_tokens = min(request.max_tokens, _MAX_ANSWER_TOKENS)
            prompt_index = prompt_indices.setdefault(str(sample.content), len(prompt_indices))
            self._prompt_index_of_request[request.request_id] = prompt_index
            yield request

    def _example(self, request: Request, states: Tensor) -> TrainingExample:
        states = states[: len(request.tokens) - 1]  # each position needs a next token
        return TrainingExample(
            prompt_index=self._prompt_index_of_request[request.submitted.request_id],
            token_ids=torch.tensor(request.tokens[: len(states) + 1]),
            states=states,
            answer_start=len(request.submitted.prompt_token_ids) - 1,
        )
