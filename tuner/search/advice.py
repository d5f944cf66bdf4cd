"""What would raise the rate, where settings do not."""

from dataclasses import replace

from tune.tuner.recipe.schema import Recipe
from tune.tuner.recipe.slo import Slo
from tune.tuner.simulate.forecast import Forecast
from tune.tuner.trial.idle_latency import IdleLatency

_LOOSER = 1.5


def what_would_help(forecast: Forecast) -> list[str]:
    recipe, now = forecast.recipe, forecast.capacity()
    looser = {slo.name: f"{slo.limit_s * _LOOSER * 1e3:f}ms" for slo in recipe.slos}
    relaxed = replace(forecast, recipe=recipe.model_copy(update={"slo": looser})).capacity(guess=now)
    faster = forecast.capacity(guess=2 * now, slowness=0.5)
    if faster <= now:  # the time ran out before the estimates were refined
        return []
    lines = [f"Steps of half the time would carry about {faster:.3g} requests/s: {_faster_steps(recipe)}."]
    if relaxed > 1.1 * now:
        return [*lines, f"Limits {_LOOSER - 1:.0%} higher would allow about {relaxed:.3g} requests/s."]
    return [*lines, "Higher limits would gain little."]


def below_the_floor(recipe: Recipe, floor: IdleLatency) -> list[str]:
    missed = [slo for slo in recipe.slos if slo.name in floor.missed]
    limits = " ".join(f"--slo {slo.name}={1.5 * floor.measured_s[slo.name] * 1e3:.0f}ms" for slo in missed)
    shorter = sorted({length for slo in missed for length in _lengths_behind(slo)})
    return [
        f"Raise the limit well above that{'' if floor.cut_short else f', as in {limits}'}.",
        *([f"Or shorten the {' or '.join(shorter)}."] if shorter else []),
        f"Or make the steps faster: {_faster_steps(recipe)}.",
    ]


def _lengths_behind(slo: Slo) -> tuple[str, ...]:
    return {"ttft": ("prompts",), "e2e": ("answers", "prompts")}.get(slo.metric, ())


def _faster_steps(recipe: Recipe) -> str:
    can_round = recipe.model.quantization == "none" and not recipe.external
    return (
        "more or faster cores, a smaller model"
        + ", or model.quantization=int8, which changes answers a little" * can_round
    )
