"""Offline generation, with the frontend and the core in the caller's process."""

import itertools
import os
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tune.engine.builder import build_core
from tune.engine.config import EngineConfig
from tune.engine.errors import RequestError
from tune.engine.frontend.generation import Generation, RequestOutput
from tune.engine.frontend.intake import Intake, Prompt
from tune.engine.frontend.sampling_params import SamplingParams, is_whole
from tune.engine.frontend.tokenizer import Message, Tokenizer
from tune.engine.models import hub


class LLM:
    """`model` is a hub id or a folder. Knobs go by their bare names: LLM(model, dtype="float32", max_num_seqs=8)."""

    def __init__(self, model: str | os.PathLike[str] | EngineConfig, **knobs: Any) -> None:
        self.config = EngineConfig.of(model, knobs)
        folder = hub.locate(self.config.model)
        tokenizer = Tokenizer(self.config.model, folder)
        self.core = build_core(self.config, folder, report=lambda _: None)
        self.info = self.core.info
        self._intake = Intake(self.config, self.info, tokenizer)
        self._ids = itertools.count()
        self._busy = threading.Lock()
        for note in self.info.notes:
            warnings.warn(note, stacklevel=2)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Returns an output for each prompt, in their order. If one prompt is refused, none runs."""
        single = isinstance(prompts, str | Mapping) or (len(prompts) > 0 and is_whole(prompts[0]))
        batch = cast(Sequence[Prompt], [prompts] if single else prompts)
        if not isinstance(sampling_params, Sequence):
            sampling_params = [sampling_params or SamplingParams()] * len(batch)
        priority = [0] * len(batch) if priority is None else priority
        for field, values in (("sampling_params", sampling_params), ("priority", priority)):
            if len(values) != len(batch):
                raise RequestError(field, f"got {len(values)} for {len(batch)} prompts")
        generations = [self._intake.prepare(*request) for request in zip(batch, sampling_params, priority, strict=True)]

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with self._busy, Progress(*columns, console=Console(stderr=True), disable=not use_tqdm) as progress:
            bar = progress.add_task("Generating", total=len(generations))
            unfinished = {generation.request.request_id: generation for generation in generations}
            try:
                for _ in self._run(unfinished):
                    progress.advance(bar)
            finally:
                for request_id in unfinished:
                    self.core.scheduler.abort(request_id)
        return [generation.output(str(next(self._ids))) for generation in generations]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of several."""
        conversations = [messages] if not messages or isinstance(messages[0], Mapping) else messages
        return self.generate([{"messages": turns} for turns in conversations], sampling_params, use_tqdm=use_tqdm)

    def _run(self, unfinished: dict[str, Generation]) -> Iterator[Generation]:
        """Takes generations out of `unfinished` and yields them as they finish."""
        for generation in unfinished.values():
            self.core.scheduler.add(generation.request)
        while self.core.has_work:
            for new in self.core.step():
                if unfinished[new.request_id].push(new):
                    self.core.scheduler.abort(new.request_id)
                if unfinished[new.request_id].finish_reason:
                    yield unfinished.pop(new.request_id)
