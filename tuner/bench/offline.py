"""The latency and throughput benchmarks, which run the engine in this process with no server."""

import contextlib
import itertools
import time
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from tune.engine import LLM
from tune.engine.config.schema import EngineConfig
from tune.tuner.bench.acceptance import RANDOM_PROMPTS, Acceptance
from tune.tuner.bench.intervals import has_independent_sections, rates_by_section, split
from tune.tuner.bench.metrics import percentile_of
from tune.tuner.bench.offline_requests import OfflineRequests, requests_for
from tune.tuner.bench.reporter import BenchReporter
from tune.tuner.workload.dataset import Dataset

_PERCENTILES = (10, 25, 50, 75, 90, 99)


class _FinishedRequest(NamedTuple):
    """When a request ended, from the start of the run, and its token counts."""

    end_s: float
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    num_texts: int


def start_engine(config: EngineConfig, reporter: BenchReporter, **knobs: Any) -> LLM:
    """Loads one replica of `config`. `knobs` are LLM's keywords, and override it."""
    if len(config.slots) > 1:
        reporter.warn("This measures one replica; `tune bench serve` measures them together.")
        knobs |= {"data": 1, "disaggregation": None}
    reporter.note("Loading the model")
    with warnings.catch_warnings(action="ignore"):  # they repeat the notes
        llm = LLM(config, **knobs)
    for note in llm.info.notes:
        reporter.warn(note)
    reporter.note(f"Backend: {llm.info.backend}, {llm.info.dtype}")
    return llm


def latency(
    llm: LLM,
    dataset: Dataset,
    reporter: BenchReporter,
    *,
    batch_size: int,
    num_warmups: int,
    num_iterations: int,
    seed: int,
) -> dict[str, Any]:
    """Times one batch over and over, with fresh prompts of the same lengths. Returns the result's JSON."""
    max_num_seqs = llm.config.scheduler.max_num_seqs
    batch = list(itertools.islice(dataset.draw(seed, llm.info.max_model_len), batch_size))
    num_texts = sum(len(sample.texts) for sample in batch)
    if max(batch_size, num_texts) > max_num_seqs:
        reporter.warn(f"Only {max_num_seqs} of the batch run at once (scheduler.max_num_seqs).")
    num_runs = num_warmups + num_iterations
    times_s = []
    with contextlib.suppress(KeyboardInterrupt), reporter.progress("Iterations", num_runs) as advance:
        for _ in range(num_runs):
            requests = requests_for(llm, batch, dataset.task)
            start = time.perf_counter()
            list(requests.run())
            times_s.append(time.perf_counter() - start)
            advance()
    times_s = times_s[num_warmups:]
    if not times_s:
        raise KeyboardInterrupt
    mean_s = percentile_of(times_s, None)
    return {
        "batch_size": batch_size,
        "avg_latency": mean_s,
        "latencies": times_s,
        "percentiles": {str(percentile): percentile_of(times_s, percentile) for percentile in _PERCENTILES},
        "output_throughput": sum(sample.output_len for sample in batch) / mean_s,
        **_text_figures(num_texts, mean_s),
        "interrupted": len(times_s) < num_iterations,
        "rows_too_long": dataset.num_too_long,
        **_acceptance(llm, dataset, reporter),
        "sections": {"avg_latency": [percentile_of(section, None) for section in split(times_s)]},
    }


def throughput(llm: LLM, dataset: Dataset, reporter: BenchReporter, *, num_prompts: int, seed: int) -> dict[str, Any]:
    """Gives the engine all prompts at once. Returns the result's JSON.

    After Ctrl-C, it counts the requests that had finished, over the time until the last of them.
    """
    samples = list(itertools.islice(dataset.draw(seed, llm.info.max_model_len), num_prompts))
    finished = _run_all(requests_for(llm, samples, dataset.task), reporter, num_prompts)
    if not finished:
        raise KeyboardInterrupt
    ends_s, input_tokens, output_tokens, cached_tokens, texts = zip(*finished, strict=True)
    all_tokens = [request.input_tokens + request.output_tokens for request in finished]
    elapsed_s = ends_s[-1]
    spans = _spans_of_rounds(ends_s) if any(texts) else _spans_in_a_batch(ends_s, llm.config.scheduler.max_num_seqs)
    amounts = {
        "requests_per_second": [1] * len(finished),
        "tokens_per_second": all_tokens,
        "input_tokens_per_second": input_tokens,
        "output_tokens_per_second": output_tokens,
    }
    if any(texts):
        amounts["input_sequence_throughput"] = texts
    sections = {}
    if has_independent_sections(spans, elapsed_s):
        sections = {key: rates_by_section(spans, values, elapsed_s) for key, values in amounts.items()}
    return {
        "elapsed_time": elapsed_s,
        "num_requests": len(finished),
        "total_num_tokens": sum(all_tokens),
        "total_input_tokens": sum(input_tokens),
        "total_output_tokens": sum(output_tokens),
        "total_cached_tokens": sum(cached_tokens),
        **{key: sum(values) / elapsed_s for key, values in amounts.items()},
        **_text_figures(sum(texts), elapsed_s),
        "interrupted": len(finished) < num_prompts,
        "rows_too_long": dataset.num_too_long,
        **_acceptance(llm, dataset, reporter),
        "output_rate_over_time": rates_by_section(spans, output_tokens, elapsed_s),
        **({"text_rate_over_time": rates_by_section(spans, texts, elapsed_s)} if any(texts) else {}),
        "sections": sections,
    }


def _run_all(requests: OfflineRequests, reporter: BenchReporter, num_prompts: int) -> list[_FinishedRequest]:
    """Returns the requests in the order in which they finished, up to any Ctrl-C."""
    finished = []
    with contextlib.suppress(KeyboardInterrupt), reporter.progress("Requests", num_prompts) as advance:
        start = time.perf_counter()
        for ended_together in requests.run():
            end_s = time.perf_counter() - start
            for counts in ended_together:
                finished.append(_FinishedRequest(end_s, *counts))
                advance()
    return finished


def _spans_in_a_batch(ends_s: Sequence[float], max_num_seqs: int) -> list[tuple[float, float]]:
    """The first batch starts at once, and each later request about when an earlier one leaves the batch."""
    starts_s = [0.0] * max_num_seqs + list(ends_s)
    return list(zip(starts_s, ends_s, strict=False))


def _spans_of_rounds(ends_s: Sequence[float]) -> list[tuple[float, float]]:
    """The requests of a round end together, and start when the round before has ended."""
    starts_s = {end_s: start_s for start_s, end_s in itertools.pairwise([0.0, *sorted(set(ends_s))])}
    return [(starts_s[end_s], end_s) for end_s in ends_s]


def _text_figures(num_texts: int, duration_s: float) -> dict[str, float]:
    if not num_texts:
        return {}
    return {"total_input_sequences": num_texts, "input_sequence_throughput": num_texts / duration_s}


def _acceptance(llm: LLM, dataset: Dataset, reporter: BenchReporter) -> dict[str, float]:
    """Returns the figures of speculative decoding since the engine started, which includes any warm-up."""
    acceptance = Acceptance.of_core(llm.core.scheduler.load)
    if acceptance.drafts and not dataset.has_text:
        reporter.warn(RANDOM_PROMPTS)
    return acceptance.to_json()
