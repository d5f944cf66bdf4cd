"""The result of a serve benchmark."""

import math
from collections.abc import Sequence

from rich import box
from rich.table import Column, Table

from tune.tuner.bench.load import UNFINISHED
from tune.tuner.bench.metrics import STATS, Summary
from tune.tuner.recipe.slo import Slo
from tune.tuner.report.terminal import console, milliseconds, say


def show_summary(summary: Summary, slos: Sequence[Slo]) -> None:
    def line(text: str, style: str | None = None) -> None:
        say(text, style, stderr=False)

    if summary.overloaded:
        advice = f"Try --qps {summary.suggested_qps:g}." if summary.suggested_qps else "Try a longer --drain."
        line(
            f"Overloaded: {summary.offered_qps:.1f} requests/s were offered and {summary.served_qps:.1f} served. "
            f"The queue kept growing, so the latencies below grow with the length of the run. {advice}",
            "bold yellow",
        )
    elif unfinished := summary.failures.get(UNFINISHED):
        line(f"{unfinished} did not finish in time. Try a lower --qps or a longer --drain.", "bold yellow")
    if not summary.valid:
        line(f"Not valid: the client sent up to {milliseconds(summary.send_lag_s)} ms late (p99).", "bold yellow")
    offered = "all at once" if math.isinf(summary.offered_qps) else f"{summary.offered_qps:.2f}/s"
    line(f"Requests:   {summary.completed} completed, {summary.failed} failed, in {summary.duration_s:.1f} s")
    for cause, count in list(summary.failures.items())[:5]:
        line(f"            {count} × {cause}", "red")
    line(f"Rate:       offered {offered}, served {summary.served_qps:.2f}/s")
    line(
        f"Tokens/s:   {summary.output_tokens / summary.duration_s:,.1f} output, "
        f"{(summary.input_tokens + summary.output_tokens) / summary.duration_s:,.1f} in all; "
        f"{summary.cached_tokens / max(summary.input_tokens, 1):.0%} of the input was cached"
    )
    table = Table("ms", *(Column(stat, justify="right") for stat in STATS), box=box.SIMPLE_HEAD)
    for metric, values in summary.latency_s.items():
        table.add_row(metric.upper(), *map(milliseconds, values.values()))
    console(stderr=False).print(table)
    for slo in slos:
        measured = summary.slo_s[slo.name]
        verdict, style = ("missed", "bold red") if measured > slo.limit_s else ("met", "green")
        line(f"The recipe's {slo} was {verdict} in this run: {milliseconds(measured)} ms.", style)
    if summary.failed:
        line("A failed request counts as infinitely late.")
    if summary.completed + summary.failed < 100:
        line("With fewer than 100 requests, p99 is just the slowest one.")
