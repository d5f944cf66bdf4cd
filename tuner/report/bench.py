"""The reports of the `tune bench` commands."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from tune.tuner.bench.acceptance import RANDOM_PROMPTS, Acceptance
from tune.tuner.bench.compare import CONFIDENCE, Comparison, Difference
from tune.tuner.bench.load import UNFINISHED
from tune.tuner.bench.metrics import needed_for
from tune.tuner.bench.summary import Summary
from tune.tuner.report.sheet import Sheet
from tune.tuner.report.terminal import milliseconds, progress_bar, say

METRIC_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "max_itl": "Worst gap", "e2e": "E2E"}
_MAX_FAILURE_CAUSES = 5
_MIN_OUTPUT_SHARE = 0.95  # of the tokens asked for; a server that writes fewer had a lighter load than the workload


class TerminalReporter:
    """A BenchReporter that prints to stderr."""

    def note(self, text: str) -> None:
        say(text)

    def warn(self, text: str) -> None:
        say(text, "yellow")

    def progress(self, label: str, total: int | None) -> AbstractContextManager[Callable[[], None]]:
        return progress_bar(label, total)


def serve_sheet(summary: Summary) -> Sheet:
    options = summary.options
    table = [["ms", *options.stats]]
    for metric in options.metrics:
        cells = [milliseconds(summary.latency_s(metric, percentile)) for percentile in options.stats.values()]
        table.append([METRIC_NAMES[metric], *cells])
    notes = ["A failed request counts as infinitely late."] if summary.failures else []
    notes += _random_prompt_notes([summary])
    notes += _slo_notes(summary)
    notes += _small_sample_notes(len(summary.results), options.percentiles, "requests")
    return Sheet("Serving", warnings=_serve_warnings(summary), facts=_serve_facts(summary), table=table, notes=notes)


def _serve_warnings(summary: Summary) -> list[str]:
    warnings = []
    if summary.overloaded:
        advice = f"Try --qps {summary.suggested_qps:g}." if summary.suggested_qps else "Try a longer --drain."
        warnings.append(
            f"Overloaded: {summary.offered_qps:.1f} requests/s were offered and {summary.served_qps:.1f} served. "
            f"The queue kept growing, so the latencies below grow with the length of the run. {advice}"
        )
    elif num_unfinished := summary.failures.get(UNFINISHED):
        warnings.append(f"{num_unfinished} did not finish in time. Try less load or a longer --drain.")
    if not summary.valid:
        warnings.append(f"Not valid: the client sent up to {milliseconds(summary.send_lag_s)} ms late (p99).")
    if num_held := sum(result.held for result in summary.results):
        warnings.append(f"{num_held} requests waited for room under --max-concurrency, which counts in their latency.")
    tokens_asked = sum(result.sample.output_len for result in summary.done if result.sample)
    if summary.output_tokens < _MIN_OUTPUT_SHARE * tokens_asked:
        warnings.append(f"The server wrote only {summary.output_tokens / tokens_asked:.0%} of the tokens asked for.")
    return warnings + _coverage_warnings(summary.interrupted, summary.num_too_long)


def _serve_facts(summary: Summary) -> dict[str, str]:
    num_failed = len(summary.results) - summary.completed
    facts = {"Requests": f"{summary.completed} completed, {num_failed} failed, in {summary.duration_s:.1f} s"}
    if num_failed:
        causes = list(summary.failures.items())[:_MAX_FAILURE_CAUSES]
        facts["Failures"] = "; ".join(f"{count} × {cause}" for cause, count in causes)

    facts["Rate"] = f"served {summary.served_qps:.2f}/s"
    if math.isfinite(summary.offered_qps):
        facts["Rate"] = (
            f"offered {summary.offered_qps:.2f}/s, sent {summary.delivered_qps:.2f}/s "
            f"(p99 lag {milliseconds(summary.send_lag_s)} ms), {facts['Rate']}"
        )
    if summary.good_qps is not None:
        limits = (f"{metric} {limit_s * 1e3:g} ms" for metric, limit_s in summary.options.goodput_limits_s.items())
        facts["Goodput"] = f"{summary.good_qps:.2f}/s within {', '.join(limits)}"

    if summary.num_texts:
        token_rate = summary.input_tokens / summary.duration_s
        return facts | {"Texts/s": f"{summary.num_texts / summary.duration_s:,.1f}, with {token_rate:,.0f} tokens/s"}
    hits = "the server reported no cache hits"
    if summary.cached_tokens:
        hits = f"{summary.cached_tokens / max(summary.input_tokens, 1):.0%} of the input was cached"
    output_rate = summary.output_tokens / summary.duration_s
    total_rate = (summary.input_tokens + summary.output_tokens) / summary.duration_s
    facts["Tokens/s"] = f"{output_rate:,.1f} output, {total_rate:,.1f} in all; {hits}"
    return facts | _acceptance_facts(summary.acceptance)


def _slo_notes(summary: Summary) -> list[str]:
    notes = []
    for slo, measured_s in summary.slo_s.items():
        if math.isnan(measured_s):
            notes.append(f"{slo} cannot be judged: it has no samples.")
        elif measured_s > slo.limit_s:
            notes.append(f"{slo} was missed in this run: {milliseconds(measured_s)} ms.")
        elif summary.interrupted:
            notes.append(f"{slo} cannot be judged: the run was cut short.")
        else:
            notes.append(f"{slo} was met in this run: {milliseconds(measured_s)} ms.")
    return notes


def sweep_sheet(points: Sequence[Summary]) -> Sheet:
    options = points[0].options
    tail = max(options.percentiles)
    metrics = [metric for metric in ("ttft", "tpot", "e2e") if metric in options.metrics]
    columns = [(metric, percentile) for metric in metrics for percentile in (50, tail)]
    header = ["offered/s", "served"]
    if options.goodput_limits_s:
        header.append("good")
    header += [f"{METRIC_NAMES[metric]}\np{percentile:g}" for metric, percentile in columns]

    warnings = _coverage_warnings(points[-1].interrupted, points[-1].num_too_long)
    sheet = Sheet("Latency against load", warnings=warnings, table=[header])
    for point in points:
        rates = [f"{rate:.2f}" for rate in (point.offered_qps, point.served_qps, point.good_qps) if rate is not None]
        sheet.table.append([*rates, *(milliseconds(point.latency_s(*column)) for column in columns)])
        sheet.facts |= _acceptance_facts(point.acceptance, f"Drafts at {rates[0]}/s")
        if flaws := _flaws(point):
            sheet.notes.append(f"At {rates[0]}/s: {', '.join(flaws)}.")
    sheet.notes += _random_prompt_notes(points)
    sheet.notes.append("Times are in ms.")
    sheet.notes += _small_sample_notes(min(len(point.results) for point in points), [tail], "requests")
    return sheet


def _flaws(point: Summary) -> list[str]:
    flaws = {"overloaded": point.overloaded, "had failures": bool(point.failures), "not valid": not point.valid}
    flaws |= {f"missed {slo}": measured_s > slo.limit_s for slo, measured_s in point.slo_s.items()}
    return [flaw for flaw, is_present in flaws.items() if is_present]


def batch_sheet(result: dict[str, Any]) -> Sheet:
    sheet = Sheet("Step time against batch size", warnings=_coverage_warnings(result["interrupted"], 0))
    sheet.facts["Roofline"] = (
        f"{result['bytes_per_second'] / 1e9:.1f} GB/s, {result['operations_per_second'] / 1e9:.0f} GOP/s; "
        f"arithmetic outweighs reading the weights from a batch of {result['ridge_batch_size']:.0f}"
    )
    sheet.facts["Context"] = f"{result['context_len']} tokens"
    sheet.table = [["batch", "step ms", "tokens/s", "roofline ms", "bound by", "reached"]]
    for point in result["points"]:
        roofline_ms, bound = max((point["memory_bound_ms"], "memory"), (point["compute_bound_ms"], "arithmetic"))
        mark = " *" if point["batch_size"] == result["saturation_batch_size"] else ""
        row = [
            f"{point['batch_size']}{mark}",
            f"{point['step_ms']:,.1f}",
            f"{point['output_throughput']:,.0f}",
            f"{roofline_ms:,.1f}",
            bound,
            f"{roofline_ms / point['step_ms']:.0%}",
        ]
        sheet.table.append(row)
    sheet.notes.append("* The saturation batch: the smallest with 90% of the highest throughput measured.")
    if result["saturation_batch_size"] == result["points"][-1]["batch_size"]:
        sheet.notes.append("That is the largest one tried, so saturation may lie beyond it.")
    return sheet


def latency_sheet(result: dict[str, Any]) -> Sheet:
    num_iterations = len(result["latencies"])
    percentiles = result["percentiles"]
    rate = {"Tokens/s": f"{result['output_throughput']:,.1f} output"}
    if "input_sequence_throughput" in result:
        rate = {"Texts/s": f"{result['input_sequence_throughput']:,.1f}"}
    return Sheet(
        "Latency of one batch",
        warnings=_coverage_warnings(result["interrupted"], result["rows_too_long"]),
        facts={
            "Batch": f"{result['batch_size']} requests, {num_iterations} times",
            **rate,
            **_acceptance_facts(Acceptance.from_json(result)),
        },
        table=[
            ["ms", "mean", *(f"p{percentile}" for percentile in percentiles)],
            ["Latency", *map(milliseconds, (result["avg_latency"], *percentiles.values()))],
        ],
        notes=_small_sample_notes(num_iterations, (90, 99), "iterations"),
    )


def throughput_sheet(result: dict[str, Any]) -> Sheet:
    table = [["", "count", "a second"]]
    for label, count_key, rate_key in (
        ("Requests", "num_requests", "requests_per_second"),
        ("Texts", "total_input_sequences", "input_sequence_throughput"),
        ("Input tokens", "total_input_tokens", "input_tokens_per_second"),
        ("Output tokens", "total_output_tokens", "output_tokens_per_second"),
        ("All tokens", "total_num_tokens", "tokens_per_second"),
    ):
        if result.get(count_key):
            table.append([label, f"{result[count_key]:,}", f"{result[rate_key]:,.2f}"])
    cached_share = result["total_cached_tokens"] / result["total_input_tokens"]
    return Sheet(
        "Throughput",
        warnings=_coverage_warnings(result["interrupted"], result["rows_too_long"]),
        facts={
            "Time": f"{result['elapsed_time']:,.1f} s; {cached_share:.0%} of the input was cached",
            **_acceptance_facts(Acceptance.from_json(result)),
        },
        table=table,
    )


def comparison_sheet(comparison: Comparison) -> Sheet:
    return Sheet(
        "Comparison",
        warnings=comparison.cautions,
        table=[["", "A", "B", "change", "interval", "B is"], *map(_comparison_row, comparison.differences)],
        notes=[
            f"The intervals hold together with {CONFIDENCE:.0%} confidence. A figure with too few samples has none.",
            "They cover the variation within each run, not a machine that changed between the two.",
        ],
    )


def _comparison_row(difference: Difference) -> list[str]:
    def share_of_a(amount: float | None) -> float | None:
        if amount is None or math.isinf(amount) or not 0 < difference.a < math.inf:
            return None
        return amount / difference.a

    change = share_of_a(difference.b - difference.a)
    low = share_of_a(difference.low)
    high = share_of_a(difference.high)
    return [
        difference.figure,
        *(f"{value:,.4g}" if value < 1000 else f"{value:,.0f}" for value in (difference.a, difference.b)),
        "-" if change is None else f"{change:+.1%}",
        "-" if low is None or high is None else f"{low:+.0%} to {high:+.0%}",
        difference.verdict,
    ]


def _coverage_warnings(interrupted: bool, rows_too_long: int) -> list[str]:
    """Returns warnings about requests that a result leaves out."""
    warnings = []
    if interrupted:
        warnings.append("Interrupted: this covers only what had finished, which leaves out the slowest.")
    if rows_too_long:
        warnings.append(f"Left out {rows_too_long:,} rows that exceed the model's context.")
    return warnings


def _acceptance_facts(acceptance: Acceptance, label: str = "Drafts") -> dict[str, str]:
    return {label: str(acceptance)} if acceptance.drafts else {}


def _random_prompt_notes(runs: Sequence[Summary]) -> list[str]:
    """Returns a note if speculative decoding was measured on random prompts."""
    samples = (result.sample for run in runs if run.acceptance.drafts for result in run.results)
    return [RANDOM_PROMPTS] if any(sample and not sample.content for sample in samples) else []


def _small_sample_notes(count: int, percentiles: Sequence[float], noun: str) -> list[str]:
    return [
        f"With fewer than {needed_for(percentile)} {noun}, p{percentile:g} is just the slowest one."
        for percentile in percentiles
        if count < needed_for(percentile)
    ]
