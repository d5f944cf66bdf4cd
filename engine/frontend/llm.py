"""Offline generation, with the frontend and the core in the caller's process."""

import itertools
import os
import threading
import warnings
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, cast

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from tune.engine.builder import build_core
from tune.engine.config import EngineConfig
from tune.engine.errors import ConfigError, RequestError
from tune.engine.family import Family
from tune.engine.frontend.generation import Generation, generation_id
from tune.engine.frontend.intake import Intake, Prompt, is_whole
from tune.engine.frontend.outputs import BeamSearchOutput, BeamSearchSequence, RequestOutput
from tune.engine.frontend.sampling_params import BeamSearchParams, SamplingParams
from tune.engine.frontend.tokenizer import Tokenizer
from tune.engine.grammar.compiler import Compiler, PendingGrammar
from tune.engine.protocol import Grammar, NewRequest, Order, ResetPrefixCache
from tune.engine.speculative.files import fetch

Messages = Sequence[Mapping[str, Any]]
EachParams = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """`model` is a hub id or a folder. Knobs go by their bare names: LLM(model, dtype="float32", max_num_seqs=8)."""

    def __init__(self, model: str | os.PathLike[str] | EngineConfig, **knobs: Any) -> None:
        self.config = EngineConfig.of(model, knobs)
        if len(self.config.slots) > 1:
            raise ConfigError("LLM runs one replica; for parallel.data or disaggregation, use AsyncLLM or `tune up`")
        folder = fetch(self.config)
        tokenizer = self._tokenizer = Tokenizer(self.config.model, folder)
        self.core = build_core(self._with_own_store(), folder, report=lambda _: None)
        self.info = self.core.info
        self._intake = Intake(self.config, self.info, tokenizer)
        self._compiler = Compiler(folder, self.info.vocab_size)
        self._ids = itertools.count()
        self._busy = threading.Lock()
        for note in self.info.notes:
            warnings.warn(note, stacklevel=2)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: EachParams = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Returns an output for each prompt, in their order. If one prompt is refused, none runs."""
        batch = _as_batch(prompts)
        each = _for_each(sampling_params, len(batch))
        if priority is not None:
            _check_count("priority", priority, len(batch))
            each = [params.changed(priority=rank) for params, rank in zip(each, priority, strict=True)]
        outputs, columns = {}, (*Progress.get_default_columns(), MofNCompleteColumn())
        with (
            Progress(*columns, console=Console(stderr=True), disable=not use_tqdm) as progress,
            closing(self.as_completed(batch, each)) as completed,
        ):
            bar = progress.add_task("Generating", total=len(batch))
            for index, output in completed:
                outputs[index] = output
                progress.advance(bar)
                if output.error:
                    warnings.warn(f"prompt {index} ended early: {output.error}", stacklevel=2)
        return [outputs[index] for index in range(len(batch))]

    def as_completed(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: EachParams = None
    ) -> Generator[tuple[int, RequestOutput], None, None]:
        """Yields each prompt's index and output as it finishes. The engine is busy until this ends or is closed."""
        batch = _as_batch(prompts)
        generations = list(map(self._intake.prepare, batch, _for_each(sampling_params, len(batch))))
        places = {generation: (index, str(next(self._ids))) for index, generation in enumerate(generations)}
        with self._busy, self._torch_threads():
            try:
                for generation in self._run(generations):
                    index, request_id = places[generation]
                    yield index, generation.output(request_id)
            finally:
                for generation in generations:
                    self._send(generation.end("abort"), {})

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: EachParams = None,
        *,
        use_tqdm: bool = True,
        chat_template_kwargs: dict[str, Any] | None = None,
        continue_final_message: bool | None = None,
        **fields: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of several. `fields` are `tools` and the others of a Conversation."""
        conversations = [messages] if not messages or isinstance(messages[0], Mapping) else messages
        each = [
            params.changed(chat_template_kwargs=chat_template_kwargs, continue_final_message=continue_final_message)
            for params in _for_each(sampling_params, len(conversations))
        ]
        return self.generate([{"messages": turns, **fields} for turns in conversations], each, use_tqdm=use_tqdm)

    def beam_search(
        self, prompts: Prompt | Sequence[Prompt], params: BeamSearchParams, *, use_tqdm: bool = False
    ) -> list[BeamSearchOutput]:
        settings = dict(vars(params))
        search = SamplingParams(use_beam_search=True, echo=True, n=settings.pop("beam_width"), **settings)
        return [
            BeamSearchOutput(
                [
                    BeamSearchSequence(
                        output.prompt_token_ids + beam.token_ids,
                        beam.text,
                        beam.cumulative_logprob or 0.0,
                        beam.finish_reason,
                    )
                    for beam in output.outputs
                ]
            )
            for output in self.generate(prompts, search, use_tqdm=use_tqdm)
        ]

    def get_tokenizer(self) -> Any:
        """Returns the model's tokenizer from transformers."""
        return self._tokenizer.require("tokenizer")

    def reset_prefix_cache(self) -> None:
        with self._busy:
            self.core.obey(ResetPrefixCache())

    def _with_own_store(self) -> EngineConfig:
        if not self.config.needs_own_store:
            return self.config
        weakref.finalize(self, (family := Family(self.config, None)).stop)
        config = family.start_store()
        family.wait_until_ready(progress=lambda _: None)
        return config

    @contextmanager
    def _torch_threads(self) -> Iterator[None]:
        """Heads and transfers use torch's ops, after which its idle threads would spin beside the kernels' own."""
        before, uses_torch = torch.get_num_threads(), self.config.speculative.has_model or bool(self.config.connector)
        if is_lowered := before > 1 and uses_torch and self.info.backend.startswith("native"):
            torch.set_num_threads(1)
        try:
            yield
        finally:
            if is_lowered:
                torch.set_num_threads(before)

    def _run(self, generations: list[Generation]) -> Iterator[Generation]:
        """Yields them as they finish."""
        grammars = self._compile(generations)
        unfinished = {generation.id: generation for generation in generations}
        for generation in generations:
            self._send(generation.start(), grammars)
        while self.core.has_work:
            for new in self.core.step():
                if owner := unfinished.get(generation_id(new.request_id)):
                    self._send(owner.push(new), grammars)
                    if owner.finished:
                        yield unfinished.pop(owner.id)

    def _compile(self, generations: list[Generation]) -> dict[Grammar, PendingGrammar]:
        fields = {grammar: each.task.rules_field for each in generations if (grammar := each.task.request.grammar)}
        grammars = {grammar: self._compiler.submit(grammar) for grammar in fields}
        for grammar, pending in grammars.items():
            try:
                pending.constraint()
            except RequestError as error:
                raise RequestError(fields[grammar], str(error)) from None
        return grammars

    def _send(self, orders: list[Order], grammars: Mapping[Grammar, PendingGrammar]) -> None:
        for order in orders:
            grammar = order.grammar if isinstance(order, NewRequest) else None
            self.core.obey(order, grammars[grammar].constraint() if grammar else None)


def _as_batch(prompts: Any) -> Sequence[Any]:
    single = not hasattr(prompts, "__len__") or isinstance(prompts, str | Mapping)
    return [prompts] if single or (len(prompts) > 0 and is_whole(prompts[0])) else cast(Sequence[Any], prompts)


def _for_each(params: EachParams, count: int) -> Sequence[SamplingParams]:
    if isinstance(params, Sequence):
        _check_count("sampling_params", params, count)
        return params
    return [params or SamplingParams()] * count


def _check_count(field: str, values: Sequence[object], count: int) -> None:
    if len(values) != count:
        raise RequestError(field, f"got {len(values)} for {count} prompts")
