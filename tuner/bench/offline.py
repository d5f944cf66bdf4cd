"""The latency and throughput benchmarks, which run the engine in this process with no server."""

import contextlib
import itertools
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tune.engine import LLM, SamplingParams
from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError, RequestError
from tune.engine.server.openai.bodies import ChatBody, CompletionBody
from tune.tuner.bench.acceptance import RANDOM_PROMPTS, Acceptance
from tune.tuner.bench.intervals import has_independent_sections, rates_by_section, split
from tune.tuner.bench.metrics import percentile_of
from tune.tuner.bench.reporter import BenchReporter
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.prompts import Prompts
from tune.tuner.workload.sample import Sample

_PERCENTILES = (10, 25, 50, 75, 90, 99)


class _Inputs(NamedTuple):
    """What `LLM.generate` takes for some samples, with an entry for each."""

    prompts: list[Any]
    params: list[SamplingParams]
    adapters: list[str | None]


class _FinishedRequest(NamedTuple):
    """When a request ended, from the start of the run, and its token counts."""

    end_s: float
    input_tokens: int
    output_tokens: int
    cached_tokens: int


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


def _make_inputs(llm: LLM, samples: Iterable[Sample]) -> _Inputs:
    """Makes fresh prompts. A logged request's fields are read as the server would read them."""
    maker = Prompts(llm.info.vocab_size)
    inputs = _Inputs(prompts=[], params=[], adapters=[])
    for sample in samples:
        fields = {"temperature": 0, "max_tokens": sample.output_len, "ignore_eos": True, **(sample.fields or {})}
        body_type = ChatBody if isinstance(sample.content, list) else CompletionBody
        with _refusals_as_config_errors():
            body = body_type(fields | {body_type.prompt_field: maker.make(sample), "cache_salt": maker.salt(sample)})
        inputs.prompts.extend(body.prompts)
        inputs.params.append(body.params)
        inputs.adapters.append(body.options.model if body.options.model in llm.config.lora.adapters else None)
    return inputs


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
    if batch_size > max_num_seqs:
        reporter.warn(f"Only {max_num_seqs} of the batch run at once (scheduler.max_num_seqs).")
    batch = list(itertools.islice(dataset.draw(seed, llm.info.max_model_len), batch_size))
    num_runs = num_warmups + num_iterations
    times_s = []
    with contextlib.suppress(KeyboardInterrupt), reporter.progress("Iterations", num_runs) as advance:
        for _ in range(num_runs):
            inputs = _make_inputs(llm, batch)
            start = time.perf_counter()
            with _refusals_as_config_errors():
                llm.generate(inputs.prompts, inputs.params, use_tqdm=False, lora_request=inputs.adapters)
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
        "interrupted": len(times_s) < num_iterations,
        "rows_too_long": dataset.num_too_long,
        **_acceptance(llm, dataset, reporter),
        "sections": {"avg_latency": [percentile_of(section, None) for section in split(times_s)]},
    }


def throughput(llm: LLM, dataset: Dataset, reporter: BenchReporter, *, num_prompts: int, seed: int) -> dict[str, Any]:
    """Gives the engine all prompts at once. Returns the result's JSON.

    After Ctrl-C, it counts the requests that had finished, over the time until the last of them.
    """
    samples = itertools.islice(dataset.draw(seed, llm.info.max_model_len), num_prompts)
    finished = _run_all(llm, _make_inputs(llm, samples), reporter, num_prompts)
    if not finished:
        raise KeyboardInterrupt
    ends_s, input_tokens, output_tokens, cached_tokens = zip(*finished, strict=True)
    all_tokens = [request.input_tokens + request.output_tokens for request in finished]
    elapsed_s = ends_s[-1]
    # The first batch starts at once, and each later request about when an earlier one leaves the batch.
    first_batch = min(llm.config.scheduler.max_num_seqs, len(finished))
    starts_s = [0.0] * first_batch + list(ends_s)
    spans = list(zip(starts_s, ends_s, strict=False))
    amounts = {
        "requests_per_second": [1] * len(finished),
        "tokens_per_second": all_tokens,
        "input_tokens_per_second": input_tokens,
        "output_tokens_per_second": output_tokens,
    }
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
        "interrupted": len(finished) < num_prompts,
        "rows_too_long": dataset.num_too_long,
        **_acceptance(llm, dataset, reporter),
        "output_rate_over_time": rates_by_section(spans, output_tokens, elapsed_s),
        "sections": sections,
    }


def _run_all(llm: LLM, inputs: _Inputs, reporter: BenchReporter, num_prompts: int) -> list[_FinishedRequest]:
    """Returns the requests in the order in which they finished, up to any Ctrl-C."""
    finished = []
    with (
        contextlib.suppress(KeyboardInterrupt),
        reporter.progress("Requests", num_prompts) as advance,
        _refusals_as_config_errors(),
    ):
        start = time.perf_counter()
        for _, output in llm.as_completed(inputs.prompts, inputs.params, inputs.adapters):
            request = _FinishedRequest(
                end_s=time.perf_counter() - start,
                input_tokens=len(output.prompt_token_ids),
                output_tokens=len(output.outputs[0].token_ids),
                cached_tokens=output.num_cached_tokens,
            )
            finished.append(request)
            advance()
    return finished


def _acceptance(llm: LLM, dataset: Dataset, reporter: BenchReporter) -> dict[str, float]:
    """Returns the figures of speculative decoding since the engine started, which includes any warm-up."""
    acceptance = Acceptance.of_core(llm.core.scheduler.load)
    if acceptance.drafts and not dataset.has_text:
        reporter.warn(RANDOM_PROMPTS)
    return acceptance.to_json()


@contextlib.contextmanager
def _refusals_as_config_errors() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise ConfigError(f"the engine refused a request of this workload: {error}") from error
