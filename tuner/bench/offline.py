"""`tune bench latency` and `throughput`: the engine in this process, with no server."""

import contextlib
import itertools
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from tune.engine import LLM, SamplingParams
from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError, RequestError
from tune.engine.server.openai.bodies import ChatBody, CompletionBody
from tune.tuner.bench.acceptance import RANDOM_PROMPTS, Acceptance
from tune.tuner.bench.intervals import outlasts_its_spans, rates_by_section, split
from tune.tuner.bench.metrics import percentile_of
from tune.tuner.report.terminal import progress_bar, say
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.prompts import Prompts
from tune.tuner.workload.sample import Sample

_PERCENTILES = (10, 25, 50, 75, 90, 99)


def start_engine(config: EngineConfig, **knobs: Any) -> LLM:
    if len(config.slots) > 1:
        say("This measures one replica; `tune bench serve` measures them together.", "yellow")
        knobs |= {"data": 1, "disaggregation": None}
    say("Loading the model")
    with warnings.catch_warnings(action="ignore"):
        llm = LLM(config, **knobs)
    for note in llm.info.notes:
        say(note, "yellow")
    say(f"Backend: {llm.info.backend}, {llm.info.dtype}")
    return llm


def _requests(llm: LLM, samples: Iterable[Sample]) -> tuple[list[Any], list[SamplingParams], list[str | None]]:
    """Returns the prompts, params and adapters. A logged request is read as the server would read it."""
    maker = Prompts(llm.info.vocab_size)
    prompts, params, adapters = list[Any](), list[SamplingParams](), list[str | None]()
    for sample in samples:
        fields = {"temperature": 0, "max_tokens": sample.output_len, "ignore_eos": True, **(sample.fields or {})}
        kind = ChatBody if isinstance(sample.content, list) else CompletionBody
        with _as_bad_workload():
            body = kind(fields | {kind.prompt_field: maker.make(sample), "cache_salt": maker.salt(sample)})
        prompts += body.prompts
        params.append(body.params)
        adapters.append(body.options.model if body.options.model in llm.config.lora.adapters else None)
    return prompts, params, adapters


def latency(llm: LLM, dataset: Dataset, batch_size: int, warmups: int, iterations: int, seed: int) -> dict[str, Any]:
    """Times one batch over and over, with fresh prompts of the same lengths."""
    if batch_size > (limit := llm.config.scheduler.max_num_seqs):
        say(f"Only {limit} of the batch run at once (scheduler.max_num_seqs).", "yellow")
    batch, seconds = list(itertools.islice(dataset.draw(seed, llm.info.max_model_len), batch_size)), []
    with contextlib.suppress(KeyboardInterrupt), progress_bar("Iterations", warmups + iterations) as tick:
        for _ in range(warmups + iterations):
            prompts, params, adapters = _requests(llm, batch)
            start = time.perf_counter()
            with _as_bad_workload():
                llm.generate(prompts, params, use_tqdm=False, lora_request=adapters)
            seconds.append(time.perf_counter() - start)
            tick()
    if not (seconds := seconds[warmups:]):
        raise KeyboardInterrupt
    return {
        "batch_size": batch_size,
        "avg_latency": percentile_of(seconds, None),
        "latencies": seconds,
        "percentiles": {str(percentile): percentile_of(seconds, percentile) for percentile in _PERCENTILES},
        "output_throughput": sum(sample.output_len for sample in batch) / percentile_of(seconds, None),
        "interrupted": len(seconds) < iterations,
        "rows_too_long": dataset.num_too_long,
        **_acceptance(llm, dataset),
        "sections": {"avg_latency": [percentile_of(part, None) for part in split(seconds)]},
    }


def throughput(llm: LLM, dataset: Dataset, num_prompts: int, seed: int) -> dict[str, Any]:
    """After Ctrl-C, counts the requests that had finished, over the time until the last of them."""
    requests = _requests(llm, itertools.islice(dataset.draw(seed, llm.info.max_model_len), num_prompts))
    finished: list[tuple[float, int, int, int]] = []
    with contextlib.suppress(KeyboardInterrupt), progress_bar("Requests", num_prompts) as tick, _as_bad_workload():
        start = time.perf_counter()
        for _, output in llm.as_completed(*requests):
            counts = (len(output.prompt_token_ids), len(output.outputs[0].token_ids), output.num_cached_tokens)
            finished.append((time.perf_counter() - start, *counts))
            tick()
    if not finished:
        raise KeyboardInterrupt
    ends, inputs, outputs, cached = zip(*finished, strict=True)
    elapsed_s, totals = ends[-1], [a + b for a, b in zip(inputs, outputs, strict=True)]
    # A request starts about when an earlier one gives up its place.
    places = min(llm.config.scheduler.max_num_seqs, len(ends))
    spans = list(zip([0.0] * places + list(ends), ends, strict=False))
    rates = {
        "requests_per_second": [1] * len(ends),
        "tokens_per_second": totals,
        "input_tokens_per_second": inputs,
        "output_tokens_per_second": outputs,
    }
    return {
        "elapsed_time": elapsed_s,
        "num_requests": len(ends),
        "total_num_tokens": sum(totals),
        "total_input_tokens": sum(inputs),
        "total_output_tokens": sum(outputs),
        "total_cached_tokens": sum(cached),
        **{key: sum(amounts) / elapsed_s for key, amounts in rates.items()},
        "interrupted": len(ends) < num_prompts,
        "rows_too_long": dataset.num_too_long,
        **_acceptance(llm, dataset),
        "output_rate_over_time": rates_by_section(spans, outputs, elapsed_s),
        "sections": {
            key: rates_by_section(spans, amounts, elapsed_s)
            for key, amounts in rates.items()
            if outlasts_its_spans(spans, elapsed_s)
        },
    }


def _acceptance(llm: LLM, dataset: Dataset) -> dict[str, float]:
    """Since the engine started, so with any warm-up."""
    if (found := Acceptance.of_core(llm.core.scheduler.load)).drafts and not dataset.has_text:
        say(RANDOM_PROMPTS, "yellow")
    return found.to_json()


@contextlib.contextmanager
def _as_bad_workload() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise ConfigError(f"the engine refused a request of this workload: {error}") from error
