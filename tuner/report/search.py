"""A search's progress and its result."""

from pathlib import Path

from tune.tuner.bench.metrics import needed_for
from tune.tuner.recipe.schema import Recipe
from tune.tuner.report.terminal import milliseconds, say
from tune.tuner.search.probe import Probe
from tune.tuner.search.study import Outcome, Trial


def _settings(trial: Trial) -> str:
    return " ".join(f"{name}={value}" for name, value in trial.settings.items())


def _figures(probe: Probe) -> str:
    return ", ".join(f"{name} {milliseconds(value)} ms" for name, value in probe.measured_s.items())


class SearchProgress:
    def trial_started(self, trial: Trial) -> None:
        say(f"Trial {trial.number}{' (your recipe)' * (trial.number == 1)}: {_settings(trial)}")

    def trial_failed(self, trial: Trial) -> None:
        say(f"  failed: {trial.error}", "red")

    def probed(self, probe: Probe) -> None:
        verdict = "met" if probe.met else "missed" if probe.strain > 1 else "not kept up with"
        load = f"{probe.qps:6.2f} requests/s" if probe.qps else "an idle server   "
        say(f"  {load}: {verdict} ({_figures(probe)}; {probe.requests} request{'s' * (probe.requests != 1)})")

    def check_started(self, trial: Trial) -> None:
        say(f"Checking trial {trial.number} on fresh traffic")


def show_outcome(recipe: Recipe, outcome: Outcome, out: Path, commands: list[str], *, stderr: bool) -> None:
    def line(text: str, style: str | None = None) -> None:
        say(text, style, stderr=stderr)

    targets, best, own = ", ".join(map(str, recipe.slos)), outcome.best, outcome.trials[0]
    if outcome.verdict == "missed" and outcome.idle:
        which = "the settings" if len(outcome.trials) == 1 else f"any of the {len(outcome.trials)} settings"
        line(f"Missed: {targets} was not met with {which} tried.", "bold red")
        line(f"At best, one request on an idle server gave {_figures(outcome.idle)}.")
        line("Relax the SLO, shorten the workload, or try model.quantization=int8, a smaller model or more cores.")
    elif outcome.verdict == "met":
        check = outcome.checks[-1]
        line(f"Met {targets} at {check.qps:g} requests/s: {_figures(check)}.", "bold green")
        line(f"That is one run of {check.requests} fresh requests, not a guarantee; another run may miss.")
        for slo in recipe.slos:
            needed = needed_for(slo.percentile)
            if slo.metric != "itl" and check.requests < needed:
                line(f"With fewer than {needed} requests, {slo.name} is just the slowest one. A larger --budget helps.")
    else:
        found = (
            f"a short trial met {targets} at {best.qps:.3g} requests/s, but no run on fresh traffic confirmed a rate"
            if best.qps
            else f"no rate that was tried met {targets}"
        )
        line(f"Inconclusive: {found}.", "bold yellow")
        if outcome.checks:
            line(f"Fresh traffic missed at rates down to {outcome.checks[-1].qps:g} requests/s.")
        if outcome.error or outcome.interrupted:
            line(f"The search was cut short: {outcome.error or 'interrupted'}.")
        else:
            line("There was no time for another run. Raise --budget, and keep other work off the machine.")
    if not commands:
        return
    tried = f"{len(outcome.trials)} trial{'s' * (len(outcome.trials) > 1)} in {outcome.elapsed_s:.0f} s"
    if best is own:
        line(f"{tried}; none beat your recipe's own settings.")
    else:
        line(f"{tried}. In short, noisy runs your recipe carried {own.qps:.3g} requests/s and these {best.qps:.3g}:")
        line(f"  {_settings(best)}")
    line(f"Wrote {out}. Serve it, and measure it from another terminal:")
    for command in commands:
        line(f"  {command}", "bold")
