"""The plots of a search's HTML report."""

import html
import math

from plotly.graph_objects import Bar, Figure, Scatter
from plotly.subplots import make_subplots

from tune.tuner.recipe.schema import Recipe
from tune.tuner.recipe.slo import Slo
from tune.tuner.report.plots import BLUE, GREY, ORANGE, RED, styled
from tune.tuner.report.verdict import describe
from tune.tuner.search.method import Choice
from tune.tuner.search.search import Outcome
from tune.tuner.search.space import Space

_CERTIFYING = {"color": "#16a34a", "size": 14, "symbol": "star"}
_TOP = 3  # of a latency axis, in limits


def search_plots(recipe: Recipe, outcome: Outcome) -> list[Figure]:
    assert outcome.choice
    space = Space.of(recipe)
    figures = [_against_load(recipe.slos, outcome, outcome.choice, space)]
    if outcome.choice.curves:
        figures.append(_predicted_against_measured(recipe.slos, outcome, outcome.choice, space))
    return [*figures, _knobs(outcome.choice)] if outcome.choice.effects else figures


def _ms(seconds: float) -> float | None:
    return seconds * 1e3 if math.isfinite(seconds) else None


def _against_load(slos: list[Slo], outcome: Outcome, choice: Choice, space: Space) -> Figure:
    figure = make_subplots(1, len(slos), subplot_titles=[slo.name for slo in slos])
    probes = [(trial, probe) for trial in outcome.trials for probe in trial.probes]
    curves = {"before": ORANGE, "after": BLUE} if choice.before.settings != choice.after.settings else {"after": BLUE}
    for index, slo in enumerate(slos):
        traces = [
            Scatter(
                x=[p.qps for p in points],
                y=[_ms(p.figures_s[slo.name]) for p in points],
                name=f"{name}, simulated",
                mode="lines",
                line_color=colour,
            )
            for name, colour in curves.items()
            if (points := choice.curves.get(name))
        ]
        traces.append(
            Scatter(
                x=[probe.qps for _, probe in probes],
                y=[_ms(probe.measured_s[slo.name]) for _, probe in probes],
                hovertext=[html.escape(describe(space.changes(trial.settings))) for trial, _ in probes],
                marker_color=[
                    BLUE if t.settings == choice.after.settings else ORANGE if t.settings == space.own else GREY
                    for t, _ in probes
                ],
                marker_size=9,
                name="trials",
                mode="markers",
            )
        )
        measured = [_ms(each.standing.evidence[index].measured_s) for each in outcome.attempts]
        traces.append(
            Scatter(
                x=[each.qps for each in outcome.attempts],
                y=measured,
                name="certification",
                mode="markers",
                marker=_CERTIFYING,
            )
        )
        for trace in traces:
            figure.add_trace(trace.update(showlegend=index == 0), 1, index + 1)
        figure.add_hline(slo.limit_s * 1e3, row=1, col=index + 1, line={"color": RED, "dash": "dot"})
        highest = max((y for trace in traces for y in trace.y if y), default=0) / (slo.limit_s * 1e3)
        figure.update_yaxes(range=[0, min(max(highest, 1) * 1.1, _TOP) * slo.limit_s * 1e3], row=1, col=index + 1)
    return styled(
        figure.update_xaxes(title="requests/s", rangemode="tozero"), "Latency against load", 420, yaxis_title="ms"
    )


def _predicted_against_measured(slos: list[Slo], outcome: Outcome, choice: Choice, space: Space) -> Figure:
    """A trial is set beside a simulation of its very requests, and a certification beside the curve."""
    figure, every = Figure(), [1.0]
    for index, slo in enumerate(slos):
        points = [
            (trial.predicted_s[slo.name], trial.probes[0].measured_s[slo.name], describe(space.changes(trial.settings)))
            for trial in outcome.trials
            if trial.predicted_s
        ]
        points += [
            (
                choice.predicted_s(slo.name, each.qps),
                each.standing.evidence[index].measured_s,
                f"certification at {each.qps:g}/s",
            )
            for each in outcome.attempts
        ]
        predicted, measured = [_ms(point[0]) for point in points], [_ms(point[1]) for point in points]
        texts = [html.escape(point[2]) for point in points]
        figure.add_scatter(x=predicted, y=measured, hovertext=texts, name=slo.name, mode="markers", marker_size=10)
        every += filter(None, predicted + measured)
    ends = [0, 1.1 * max(every)]
    figure.add_scatter(x=ends, y=ends, name="equal", mode="lines", line={"color": GREY, "dash": "dot"})
    return styled(figure, "Predicted against measured", 420, xaxis_title="predicted, ms", yaxis_title="measured, ms")


def _knobs(choice: Choice) -> Figure:
    """Shows the best rate with each value. The knob with the widest range comes first."""
    best: dict[str, dict[str, float]] = {name: {} for name in choice.effects}
    for name, candidates in choice.effects.items():
        for each in sorted(candidates, key=lambda each: (len(value := str(each.settings[name])), value, each.qps)):
            best[name][str(each.settings[name])] = each.qps
    names = sorted(best, key=lambda name: min(best[name].values(), default=0) - max(best[name].values(), default=0))
    rows = -(-len(names) // 3)
    figure = make_subplots(rows, min(3, len(names)), subplot_titles=list(map(html.escape, names)), shared_yaxes="all")
    for index, name in enumerate(names):
        colours = [BLUE if value == str(choice.after.settings[name]) else GREY for value in best[name]]
        bars = Bar(x=list(map(html.escape, best[name])), y=list(best[name].values()), marker_color=colours, name="")
        figure.add_trace(bars, index // 3 + 1, index % 3 + 1)
    title = "Which knobs mattered: requests/s within the SLOs"
    return styled(figure.update_xaxes(type="category"), title, 100 + 260 * rows, showlegend=False)
