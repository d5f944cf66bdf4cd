"""What each benchmark says of its result."""

import math
from collections.abc import Sequence
from typing import Any

from tune.tuner.bench.acceptance import RANDOM_PROMPTS, Acceptance
from tune.tuner.bench.compare import CONFIDENCE, Comparison
from tune.tuner.bench.load import UNFINISHED
from tune.tuner.bench.metrics import needed_for
from tune.tuner.bench.summary import Summary
from tune.tuner.report.sheet import Sheet
from tune.tuner.report.terminal import milliseconds

METRIC_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "max_itl": "Worst gap", "e2e": "E2E"}


def _common_warnings(interrupted: bool, rows_too_long: int) -> list[str]:
    stopped = ["Interrupted: this covers only what had finished, which leaves out the slowest."] * interrupted
    return stopped + [f"Left out {rows_too_long:,} rows that exceed the model's context."] * bool(rows_too_long)


def _drafts(acceptance: Acceptance, topic: str = "Drafts") -> dict[str, str]:
    return {topic: str(acceptance)} if acceptance.drafts else {}


def _random_drafts(runs: Sequence[Summary]) -> list[str]:
    samples = (result.sample for run in runs if run.acceptance.drafts for result in run.results)
    return [RANDOM_PROMPTS] * any(sample and not sample.content for sample in samples)


def _serve_warnings(summary: Summary) -> list[str]:
    warnings = []
    if summary.overloaded:
        advice = f"Try --qps {summary.suggested_qps:g}." if summary.suggested_qps else "Try a longer --drain."
        warnings.append(
            f"Overloaded: {summary.offered_qps:.1f} requests/s were offered and {summary.served_qps:.1f} served. "
            f"The queue kept growing, so the latencies below grow with the length of the run. {advice}"
        )
    elif unfinished := summary.failures.get(UNFINISHED):
        warnings.append(f"{unfinished} did not finish in time. Try less load or a longer --drain.")
    if not summary.valid:
        warnings.append(f"Not valid: the client sent up to {milliseconds(summary.send_lag_s)} ms late (p99).")
    if held := sum(result.held for result in summary.results):
        warnings.append(f"{held} requests waited for room under --max-concurrency, which counts in their latency.")
    asked = sum(result.sample.output_len for result in summary.done if result.sample)
    if summary.tokens("output") < 0.95 * asked:
        warnings.append(f"The server wrote only {summary.tokens('output') / asked:.0%} of the tokens asked for.")
    return warnings + _common_warnings(summary.interrupted, summary.num_too_long)


def serve_sheet(summary: Summary) -> Sheet:
    inputs, outputs, seconds = summary.tokens("input"), summary.tokens("output"), summary.duration_s
    sheet, failed = Sheet("Serving", _serve_warnings(summary)), len(summary.results) - summary.completed
    sheet.facts["Requests"] = f"{summary.completed} completed, {failed} failed, in {seconds:.1f} s"
    if failed:
        sheet.facts["Failures"] = "; ".join(f"{count} × {cause}" for cause, count in list(summary.failures.items())[:5])
        sheet.notes.append("A failed request counts as infinitely late.")
    sheet.facts["Rate"] = f"served {summary.served_qps:.2f}/s"
    if math.isfinite(summary.offered_qps):
        sheet.facts["Rate"] = (
            f"offered {summary.offered_qps:.2f}/s, sent {summary.delivered_qps:.2f}/s "
            f"(p99 lag {milliseconds(summary.send_lag_s)} ms), {sheet.facts['Rate']}"
        )
    if summary.good_qps is not None:
        limits = ", ".join(f"{metric} {limit * 1e3:g} ms" for metric, limit in summary.figures.good_within_s.items())
        sheet.facts["Goodput"] = f"{summary.good_qps:.2f}/s within {limits}"
    cached = summary.tokens("cached")
    hits = f"{cached / max(inputs, 1):.0%} of the input was cached" if cached else "the server reported no cache hits"
    sheet.facts["Tokens/s"] = f"{outputs / seconds:,.1f} output, {(inputs + outputs) / seconds:,.1f} in all; {hits}"
    sheet.facts |= _drafts(summary.acceptance)
    sheet.notes += _random_drafts([summary])
    stats = summary.figures.stats
    sheet.table = [["ms", *stats]] + [
        [METRIC_NAMES[metric], *(milliseconds(summary.latency_s(metric, p)) for p in stats.values())]
        for metric in summary.figures.metrics
    ]
    for slo, measured in summary.slo_s.items():
        verdict = "missed" if measured > slo.limit_s else "met"
        if math.isnan(measured) or (summary.interrupted and verdict == "met"):
            sheet.notes.append(
                f"{slo} cannot be judged: {'it has no samples' if math.isnan(measured) else 'the run was cut short'}."
            )
        else:
            sheet.notes.append(f"{slo} was {verdict} in this run: {milliseconds(measured)} ms.")
    sheet.notes += _too_few(len(summary.results), summary.figures.percentiles, "requests")
    return sheet


def _too_few(count: int, percentiles: Sequence[float], what: str) -> list[str]:
    return [
        f"With fewer than {needed_for(percentile)} {what}, p{percentile:g} is just the slowest one."
        for percentile in percentiles
        if count < needed_for(percentile)
    ]


def sweep_sheet(points: Sequence[Summary]) -> Sheet:
    figures, last = points[0].figures, points[-1]
    tail = max(figures.percentiles)
    shown = [(metric, p) for metric in ("ttft", "tpot", "e2e") if metric in figures.metrics for p in (50, tail)]
    sheet = Sheet("Latency against load", _common_warnings(last.interrupted, last.num_too_long))
    good = ["good"] * bool(figures.good_within_s)
    sheet.table = [["offered/s", "served", *good, *(f"{METRIC_NAMES[metric]}\np{p:g}" for metric, p in shown)]]
    for point in points:
        rates = [f"{rate:.2f}" for rate in (point.offered_qps, point.served_qps, point.good_qps) if rate is not None]
        sheet.table.append([*rates, *(milliseconds(point.latency_s(*figure)) for figure in shown)])
        sheet.facts |= _drafts(point.acceptance, f"Drafts at {rates[0]}/s")
        flaws = {"overloaded": point.overloaded, "had failures": point.failures, "not valid": not point.valid}
        flaws |= {f"missed {slo}": value > slo.limit_s for slo, value in point.slo_s.items()}
        if found := [flaw for flaw, present in flaws.items() if present]:
            sheet.notes.append(f"At {rates[0]}/s: {', '.join(found)}.")
    sheet.notes += _random_drafts(points)
    sheet.notes += ["Times are in ms.", *_too_few(min(len(point.results) for point in points), [tail], "requests")]
    return sheet


def batch_sheet(result: dict[str, Any]) -> Sheet:
    sheet = Sheet("Step time against batch size", _common_warnings(result["interrupted"], 0))
    sheet.facts["Roofline"] = (
        f"{result['bytes_per_second'] / 1e9:.1f} GB/s, {result['operations_per_second'] / 1e9:.0f} GOP/s; "
        f"arithmetic outweighs reading the weights from a batch of {result['ridge_batch_size']:.0f}"
    )
    sheet.facts["Context"] = f"{result['context_len']} tokens"
    sheet.table = [["batch", "step ms", "tokens/s", "roofline ms", "bound by", "reached"]]
    for point in result["points"]:
        least_ms, bound = max((point["memory_bound_ms"], "memory"), (point["compute_bound_ms"], "arithmetic"))
        size = f"{point['batch_size']}{' *' * (point['batch_size'] == result['saturation_batch_size'])}"
        speed = [f"{point['step_ms']:,.1f}", f"{point['output_throughput']:,.0f}"]
        sheet.table.append([size, *speed, f"{least_ms:,.1f}", bound, f"{least_ms / point['step_ms']:.0%}"])
    sheet.notes.append("* The saturation batch: the smallest with 90% of the highest throughput measured.")
    if result["saturation_batch_size"] == result["points"][-1]["batch_size"]:
        sheet.notes.append("That is the largest one tried, so saturation may lie beyond it.")
    return sheet


def latency_sheet(result: dict[str, Any]) -> Sheet:
    count, percentiles = len(result["latencies"]), result["percentiles"]
    return Sheet(
        "Latency of one batch",
        _common_warnings(result["interrupted"], result["rows_too_long"]),
        {
            "Batch": f"{result['batch_size']} requests, {count} times",
            "Tokens/s": f"{result['output_throughput']:,.1f} output",
            **_drafts(Acceptance.from_json(result)),
        },
        [
            ["ms", "mean", *(f"p{percentile}" for percentile in percentiles)],
            ["Latency", *map(milliseconds, (result["avg_latency"], *percentiles.values()))],
        ],
        _too_few(count, (90, 99), "iterations"),
    )


def throughput_sheet(result: dict[str, Any]) -> Sheet:
    rows = {
        "Requests": ("num_requests", "requests_per_second"),
        "Input tokens": ("total_input_tokens", "input_tokens_per_second"),
        "Output tokens": ("total_output_tokens", "output_tokens_per_second"),
        "All tokens": ("total_num_tokens", "tokens_per_second"),
    }
    cached = result["total_cached_tokens"] / result["total_input_tokens"]
    return Sheet(
        "Throughput",
        _common_warnings(result["interrupted"], result["rows_too_long"]),
        {"Time": f"{result['elapsed_time']:,.1f} s; {cached:.0%} of the input was cached"}
        | _drafts(Acceptance.from_json(result)),
        [["", "count", "a second"]]
        + [[name, f"{result[count]:,}", f"{result[rate]:,.2f}"] for name, (count, rate) in rows.items()],
    )


def comparison_sheet(comparison: Comparison) -> Sheet:
    sheet = Sheet("Comparison", comparison.cautions, table=[["", "A", "B", "change", "interval", "B is"]])
    for row in comparison.differences:
        change, low, high = (
            None if x is None or not 0 < row.a < math.inf or math.isinf(x) else x / row.a
            for x in (row.b - row.a, row.low, row.high)
        )
        interval = "-" if low is None or high is None else f"{low:+.0%} to {high:+.0%}"
        values = (f"{value:,.4g}" if value < 1000 else f"{value:,.0f}" for value in (row.a, row.b))
        sheet.table.append([row.figure, *values, "-" if change is None else f"{change:+.1%}", interval, row.verdict])
    sheet.notes = [
        f"The intervals hold together with {CONFIDENCE:.0%} confidence. A figure with too few samples has none.",
        "They cover the variation within each run, not a machine that changed between the two.",
    ]
    return sheet
