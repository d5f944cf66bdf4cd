"""The plots of the HTML reports. Plotly reads a few tags in any text, so a user's text is escaped."""

import html
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from plotly.graph_objects import Bar, Figure, Scatter
from plotly.subplots import make_subplots

from tune.tuner.bench.client import Result
from tune.tuner.bench.summary import Summary
from tune.tuner.report.bench import METRIC_NAMES

_MAX_POINTS = 1000
BLUE, ORANGE, RED, GREY = "#2563eb", "#f59e0b", "#dc2626", "#64748b"


def styled(figure: Figure, title: str, height: int = 340, **layout: Any) -> Figure:
    margin = {"l": 60, "r": 20, "t": 80, "b": 50}
    return figure.update_layout(title=title, template="plotly_white", height=height, margin=margin, **layout)


def distributions(samples_s: dict[str, Sequence[float]]) -> Figure:
    figure = make_subplots(1, len(samples_s), subplot_titles=list(samples_s))
    for column, values in enumerate(samples_s.values(), 1):
        counts, edges = np.histogram([value * 1e3 for value in values if math.isfinite(value)], 30)
        figure.add_trace(Bar(x=(edges[1:] + edges[:-1]) / 2, y=counts, marker_color=BLUE, name=""), 1, column)
    return styled(figure.update_xaxes(title="ms"), "Latency distributions", showlegend=False, bargap=0.05)


def _describe(result: Result) -> str:
    content = result.sample.content if result.sample else None
    text = content[-1].get("content") if isinstance(content, list) else content
    lines = [f"{result.input_tokens} tokens in, {result.output_tokens} out", result.error, text and f"{text!s:.100}"]
    return "<br>".join(html.escape(line, quote=False) for line in lines if line)


def timeline(summary: Summary) -> Figure:
    every, start = -(-len(summary.results) // _MAX_POINTS), summary.results[0].due
    spans: dict[tuple[str, str], list[tuple[int, float, float, Result]]] = {}
    for number, result in list(enumerate(summary.results, 1))[::every]:
        if result.error:
            spans.setdefault(("failed", RED), []).append((number, result.due, result.ended, result))
        else:
            spans.setdefault(("until the first token", ORANGE), []).append(
                (number, result.due, result.chunks[0], result)
            )
            spans.setdefault(("streaming", BLUE), []).append((number, result.chunks[0], result.ended, result))
    figure = Figure()
    for (name, colour), rows in spans.items():
        figure.add_scatter(
            name=name,
            x=[time for _, begin, end, _ in rows for time in (begin - start, end - start, None)],
            y=[number for number, *_ in rows for _ in range(3)],
            hovertext=[_describe(result) for *_, result in rows for _ in range(3)],
            mode="lines",
            line={"color": colour, "width": min(8, max(1, 380 * every / len(summary.results)))},
        )
    title = "Request timeline" + f" (one request in {every})" * (every > 1)
    return styled(figure, title, 560, xaxis_title="seconds", yaxis={"title": "request", "autorange": "reversed"})


def serve_plots(summary: Summary) -> list[Figure]:
    samples: dict[str, Sequence[float]] = {METRIC_NAMES[m]: summary.samples[m] for m in summary.figures.metrics}
    return [distributions(samples), timeline(summary)]


def sweep_plots(points: Sequence[Summary]) -> list[Figure]:
    metrics, tail = points[0].figures.metrics, max(points[0].figures.percentiles)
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
    figure, sizes = Figure(), [point["batch_size"] for point in result["points"]]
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
    rates = result["output_rate_over_time"]
    seconds = [(index + 0.5) / len(rates) * result["elapsed_time"] for index in range(len(rates))]
    figure = Figure(Bar(x=seconds, y=rates, marker_color=BLUE))
    return styled(figure, "Output tokens a second", xaxis_title="seconds")
