"""The plots of the benchmarks' HTML reports. Plotly reads a few tags in any text, so a user's text is escaped."""

import html
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from plotly.graph_objects import Bar, Figure, Scatter
from plotly.subplots import make_subplots

from tune.tuner.bench.client import Result
from tune.tuner.bench.summary import Summary
from tune.tuner.report.bench import METRIC_NAMES

BLUE = "#2563eb"
ORANGE = "#f59e0b"
RED = "#dc2626"
GREY = "#64748b"

_MAX_TIMELINE_REQUESTS = 1000
_TIMELINE_PIXELS = 380  # the height that its bars share


class _Phase(NamedTuple):
    """One bar of the timeline: a part of a request's life."""

    number: int  # of the request, from 1
    start: float
    end: float
    result: Result


def styled(figure: Figure, title: str, height: int = 340, **layout: Any) -> Figure:
    """Gives a figure its title, and the look that all plots share."""
    margin = {"l": 60, "r": 20, "t": 80, "b": 50}
    return figure.update_layout(title=title, template="plotly_white", height=height, margin=margin, **layout)


def distributions(samples_s: dict[str, Sequence[float]]) -> Figure:
    """Returns a histogram of each named list of times."""
    figure = make_subplots(1, len(samples_s), subplot_titles=list(samples_s))
    for column, values in enumerate(samples_s.values(), 1):
        counts, edges = np.histogram([value * 1e3 for value in values if math.isfinite(value)], 30)
        figure.add_trace(Bar(x=(edges[1:] + edges[:-1]) / 2, y=counts, marker_color=BLUE, name=""), 1, column)
    return styled(figure.update_xaxes(title="ms"), "Latency distributions", showlegend=False, bargap=0.05)


def _hover_text(result: Result) -> str:
    content = result.sample.content if result.sample else None
    prompt = content[-1].get("content") if isinstance(content, list) else content
    lines = [f"{result.input_tokens} tokens in, {result.output_tokens} out"]
    if result.error:
        lines.append(result.error)
    if prompt:
        lines.append(f"{prompt!s:.100}")
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def timeline(summary: Summary) -> Figure:
    """Returns a row for each request, which shows its wait for the first token and its streaming."""
    results = summary.results
    stride = math.ceil(len(results) / _MAX_TIMELINE_REQUESTS)
    phases: defaultdict[tuple[str, str], list[_Phase]] = defaultdict(list)  # by name and colour
    for number, result in list(enumerate(results, 1))[::stride]:
        if result.error:
            phases["failed", RED].append(_Phase(number, result.due, result.ended, result))
        elif summary.num_texts:
            phases["until the reply", BLUE].append(_Phase(number, result.due, result.ended, result))
        else:
            phases["until the first token", ORANGE].append(_Phase(number, result.due, result.chunks[0], result))
            phases["streaming", BLUE].append(_Phase(number, result.chunks[0], result.ended, result))

    figure = Figure()
    origin = results[0].due
    line_width = min(8, max(1, _TIMELINE_PIXELS * stride / len(results)))
    for (name, colour), bars in phases.items():
        # Each bar is three points: its start, its end, and a None that breaks the line.
        figure.add_scatter(
            name=name,
            x=[time for bar in bars for time in (bar.start - origin, bar.end - origin, None)],
            y=[bar.number for bar in bars for _ in range(3)],
            hovertext=[_hover_text(bar.result) for bar in bars for _ in range(3)],
            mode="lines",
            line={"color": colour, "width": line_width},
        )
    title = f"Request timeline (one request in {stride})" if stride > 1 else "Request timeline"
    return styled(figure, title, 560, xaxis_title="seconds", yaxis={"title": "request", "autorange": "reversed"})


def serve_plots(summary: Summary) -> list[Figure]:
    latencies_s: dict[str, Sequence[float]] = {
        METRIC_NAMES[metric]: summary.latencies_s[metric] for metric in summary.options.metrics
    }
    return [distributions(latencies_s), timeline(summary)]


def sweep_plots(points: Sequence[Summary]) -> list[Figure]:
    """Returns latency and the served rate against the offered rate, then the plots of the last point."""
    metrics = points[0].options.metrics
    tail = max(points[0].options.percentiles)
    rates = [point.offered_qps for point in points]
    figure = make_subplots(1, len(metrics), subplot_titles=[METRIC_NAMES[metric] for metric in metrics])
    for column, metric in enumerate(metrics, 1):
        for percentile, colour in ((50, BLUE), (tail, ORANGE)):
            times = [point.latency_s(metric, percentile) * 1e3 for point in points]
            line = Scatter(x=rates, y=times, name=f"p{percentile:g}", line_color=colour, showlegend=column == 1)
            figure.add_trace(line, 1, column)
    figure.update_xaxes(title="requests/s").update_yaxes(rangemode="tozero")
    served = Figure(Scatter(x=rates, y=rates, name="offered", mode="lines", line={"color": GREY, "dash": "dot"}))
    served.add_scatter(x=rates, y=[point.served_qps for point in points], name="served", line_color=BLUE)
    last = [
        plot.update_layout(title=f"{plot.layout.title.text} at {rates[-1]:.3g}/s") for plot in serve_plots(points[-1])
    ]
    return [
        styled(figure, "Latency against load", yaxis_title="ms"),
        styled(served, "Requests a second", xaxis_title="offered"),
        *last,
    ]


def roofline(result: dict[str, Any]) -> Figure:
    """Returns a batch sweep's step times beside their two bounds."""
    figure = Figure()
    sizes = [point["batch_size"] for point in result["points"]]
    for key, name, line in (
        ("step_ms", "measured", {"color": BLUE}),
        ("memory_bound_ms", "bound by memory", {"color": GREY, "dash": "dot"}),
        ("compute_bound_ms", "bound by arithmetic", {"color": ORANGE, "dash": "dot"}),
    ):
        figure.add_scatter(x=sizes, y=[point[key] for point in result["points"]], name=name, line=line)
    saturated = result["points"][sizes.index(result["saturation_batch_size"])]
    star = {"color": RED, "size": 16, "symbol": "star"}
    figure.add_scatter(
        x=[saturated["batch_size"]], y=[saturated["step_ms"]], name="saturation batch", mode="markers", marker=star
    )
    axes = {"xaxis": {"type": "log", "title": "batch size", "tickvals": sizes}, "yaxis": {"type": "log", "title": "ms"}}
    return styled(figure, "Decode step beside the roofline", 480, **axes)


def rate_over_time(result: dict[str, Any]) -> Figure:
    """Returns a throughput run's rate of output tokens, or of texts, in each of its sections."""
    counts_texts = "text_rate_over_time" in result
    rates = result["text_rate_over_time" if counts_texts else "output_rate_over_time"]
    seconds = [(index + 0.5) / len(rates) * result["elapsed_time"] for index in range(len(rates))]
    figure = Figure(Bar(x=seconds, y=rates, marker_color=BLUE))
    return styled(figure, "Texts a second" if counts_texts else "Output tokens a second", xaxis_title="seconds")
