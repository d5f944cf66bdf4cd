"""The plots of a search's HTML report."""

import html
import math

from plotly.graph_objects import Bar, Figure, Scatter
from plotly.subplots import make_subplots

from tune.engine.config.slo import Slo
from tune.tuner.certify.attempt import Attempt
from tune.tuner.certify.rates import ran_too_high
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.plots import BLUE, GREY, ORANGE, RED, styled
from tune.tuner.report.verdict import describe_changes
from tune.tuner.search.goal import Candidate
from tune.tuner.search.result import SearchResult
from tune.tuner.search.state import Selection
from tune.tuner.trial.settings import Settings

_ATTEMPT_MARKERS = {
    "passed": {"color": "#16a34a", "size": 14, "symbol": "star"},
    "too many late": {"color": RED, "size": 11, "symbol": "x"},
    "undecided": {"color": GREY, "size": 11, "symbol": "diamond-open"},
}
_MAX_AXIS_IN_LIMITS = 3  # a latency axis ends at this multiple of the limit, at most
_KNOBS_PER_ROW = 3


def search_plots(recipe: Recipe, result: SearchResult) -> list[Figure]:
    assert result.selection
    figures = [_against_load(recipe.slos, result, result.selection)]
    if len(result.selection.front) > 1:
        figures.append(_front(recipe.slos, result, result.selection))
    if result.selection.curves:
        figures.append(_predicted_against_measured(recipe.slos, result, result.selection))
    if result.selection.effects:
        figures.append(_knob_effects(result.selection))
    return figures


def _ms(seconds: float) -> float | None:
    return seconds * 1e3 if math.isfinite(seconds) else None


def _against_load(slos: list[Slo], result: SearchResult, selection: Selection) -> Figure:
    """Plots, for each SLO, the trials' probes, the attempts, and the simulated curves as those corrected them."""

    def colour_of(settings: Settings) -> str:
        if settings == selection.after.settings:
            return BLUE
        return ORANGE if settings == selection.before.settings else GREY

    figure = make_subplots(1, len(slos), subplot_titles=[slo.name for slo in slos])
    probes = [(trial, probe) for trial in result.trials for probe in trial.probes]
    curve_colours = {"before": ORANGE, "after": BLUE}
    curve_names = {"before": "your recipe", "after": "chosen settings" if selection.changes else "your recipe"}
    if not selection.changes:
        del curve_colours["before"]
    for index, slo in enumerate(slos):
        traces = [
            Scatter(
                x=[result.corrected(point.qps) for point in selection.curves[name]],
                y=[_ms(point.figures_s[slo.name]) for point in selection.curves[name]],
                name=f"{curve_names[name]}, simulated",
                mode="lines",
                line_color=colour,
            )
            for name, colour in curve_colours.items()
            if selection.curves.get(name)
        ]
        traces.append(
            Scatter(
                x=[probe.qps for _, probe in probes],
                y=[_ms(probe.measured_s[slo.name]) for _, probe in probes],
                hovertext=[html.escape(describe_changes(selection.changes_of(trial.settings))) for trial, _ in probes],
                marker_color=[colour_of(trial.settings) for trial, _ in probes],
                marker_size=9,
                name="short trials",
                mode="markers",
            )
        )
        for outcome, marker in _ATTEMPT_MARKERS.items():
            if attempts := [each for each in result.attempts if _outcome(each) == outcome]:
                measured = [_ms(each.slo_result.evidence[index].measured_s) for each in attempts]
                rates = [each.qps for each in attempts]
                traces.append(Scatter(x=rates, y=measured, name=f"test: {outcome}", mode="markers", marker=marker))
        for trace in traces:
            figure.add_trace(trace.update(showlegend=index == 0), 1, index + 1)
        limit_ms = slo.limit_s * 1e3
        figure.add_hline(limit_ms, row=1, col=index + 1, line={"color": RED, "dash": "dot"}, annotation_text="limit")
        highest_ms = max((y for trace in traces for y in trace.y if y), default=0)
        top_ms = min(1.1 * max(highest_ms, limit_ms), _MAX_AXIS_IN_LIMITS * limit_ms)
        figure.update_yaxes(range=[0, top_ms], row=1, col=index + 1)
    return styled(
        figure.update_xaxes(title="requests/s", rangemode="tozero"),
        "Latency against load",
        420,
        yaxis_title="latency, ms",
    )


def _outcome(attempt: Attempt) -> str:
    if attempt.verdict == "pass":
        return "passed"
    return "too many late" if not attempt.disturbance and (attempt.given_up or ran_too_high(attempt)) else "undecided"


def _front(slos: list[Slo], result: SearchResult, selection: Selection) -> Figure:
    """Plots the Pareto front against the first SLO's limit. Any others are scaled with it."""
    slo = slos[0]
    figure = Figure(
        Scatter(
            x=[point.limit_factor * slo.limit_s * 1e3 for point in selection.front],
            y=[result.corrected(point.qps) for point in selection.front],
            hovertext=[html.escape(describe_changes(selection.changes_of(each.settings))) for each in selection.front],
            mode="lines+markers",
            line_color=BLUE,
            name="",
        )
    )
    figure.add_vline(slo.limit_s * 1e3, line={"color": RED, "dash": "dot"}, annotation_text="your SLO")
    others = ", with the other limits in proportion" if len(slos) > 1 else ""
    return styled(
        figure.update_yaxes(rangemode="tozero"),
        "What other SLOs would buy",
        xaxis_title=f"limit on {slo.name} in ms{others}",
        yaxis_title="estimated limit, requests/s",
    )


def _predicted_against_measured(slos: list[Slo], result: SearchResult, selection: Selection) -> Figure:
    """Plots each trial against a simulation of its very requests, and each attempt against the simulated curve."""
    figure = Figure()
    all_ms = [1.0]
    for index, slo in enumerate(slos):
        points = [
            (
                trial.predicted_s[slo.name],
                trial.probes[0].measured_s[slo.name],
                describe_changes(selection.changes_of(trial.settings)),
            )
            for trial in result.trials
            if trial.predicted_s
        ]
        points += [
            (
                selection.predicted_s(slo.name, each.qps),
                each.slo_result.evidence[index].measured_s,
                f"certification at {each.qps:g}/s",
            )
            for each in result.attempts
        ]
        predicted = [_ms(predicted_s) for predicted_s, _, _ in points]
        measured = [_ms(measured_s) for _, measured_s, _ in points]
        texts = [html.escape(text) for _, _, text in points]
        figure.add_scatter(x=predicted, y=measured, hovertext=texts, name=slo.name, mode="markers", marker_size=10)
        all_ms += filter(None, predicted + measured)
    ends = [0, 1.1 * max(all_ms)]
    figure.add_scatter(x=ends, y=ends, name="equal", mode="lines", line={"color": GREY, "dash": "dot"})
    return styled(figure, "Predicted against measured", 420, xaxis_title="predicted, ms", yaxis_title="measured, ms")


def _knob_effects(selection: Selection) -> Figure:
    """Plots the best capacity with each value of each knob. The knob with the widest range comes first.

    They are first estimates, and so are shown only against each other.
    """
    capacities = {knob: _capacity_by_value(knob, candidates) for knob, candidates in selection.effects.items()}

    def range_of(knob: str) -> float:
        return max(capacities[knob].values(), default=0) - min(capacities[knob].values(), default=0)

    knobs = sorted(capacities, key=range_of, reverse=True)
    num_rows = math.ceil(len(knobs) / _KNOBS_PER_ROW)
    titles = [html.escape(knob) for knob in knobs]
    figure = make_subplots(num_rows, min(_KNOBS_PER_ROW, len(knobs)), subplot_titles=titles, shared_yaxes="all")
    for index, knob in enumerate(knobs):
        by_value = capacities[knob]
        colours = [BLUE if value == str(selection.after.settings[knob]) else GREY for value in by_value]
        shares = [100 * qps / (max(by_value.values()) or 1) for qps in by_value.values()]
        bars = Bar(x=list(map(html.escape, by_value)), y=shares, marker_color=colours, name="")
        row, column = divmod(index, _KNOBS_PER_ROW)
        figure.add_trace(bars, row + 1, column + 1)
    title = "Which knobs mattered: the rate within the SLOs, in percent of the best value's"
    return styled(figure.update_xaxes(type="category"), title, 100 + 260 * num_rows, showlegend=False)


def _capacity_by_value(knob: str, candidates: list[Candidate]) -> dict[str, float]:
    """Returns the best capacity with each value. Shorter values come first, which puts numbers in order."""
    best: dict[str, float] = {}
    for candidate in candidates:
        value = str(candidate.settings[knob])
        best[value] = max(best.get(value, 0.0), candidate.qps)
    return {value: best[value] for value in sorted(best, key=lambda value: (len(value), value))}
