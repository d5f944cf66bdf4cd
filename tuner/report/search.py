"""A search's result: for the terminal and the page, and as JSON."""

from datetime import date
from pathlib import Path
from typing import Any

from tune.tuner.certify import certificate
from tune.tuner.certify.certify import ran_too_high
from tune.tuner.certify.verify import default_budget_s
from tune.tuner.recipe import destinations, fingerprints
from tune.tuner.recipe.files import Loaded
from tune.tuner.recipe.schema import Recipe
from tune.tuner.recipe.slo import format_duration
from tune.tuner.report import verdict
from tune.tuner.report.output import write_result
from tune.tuner.report.sheet import Sheet
from tune.tuner.report.terminal import milliseconds, print_json, say
from tune.tuner.search.advice import below_the_floor
from tune.tuner.search.goal import Candidate
from tune.tuner.search.search import Outcome
from tune.tuner.search.space import Space
from tune.tuner.trial.idle_latency import IdleLatency

_FORMAT_VERSION = 2


def deliver(loaded: Loaded, recipe: Recipe, outcome: Outcome, out: Path, report: Path, as_json: bool) -> None:
    """Writes the recipe first, since it matters most."""
    tuned = certificate.tuned(recipe, outcome)
    commands = certificate.write(tuned, out, say, loaded.files) if tuned else []
    sheet = search_sheet(recipe, outcome, tuned)
    say("")
    sheet.print(stderr=as_json)
    if as_json:
        print_json(_to_json(outcome, tuned, out, report, commands))
    if tuned:
        from tune.tuner.report import page, search_plots

        about = {"Model": recipe.model.name, "Workload": str(recipe.workload), "Date": date.today().isoformat()}
        text = page.render(sheet, about, search_plots.search_plots(recipe, outcome))
        write_result(report, text, destinations.sources_of(loaded))
        say(f"Wrote {out}. To serve it, to measure it, and to repeat the test:", stderr=as_json)
        for command in commands:
            say(f"  {command}", "bold", stderr=as_json)


def search_sheet(recipe: Recipe, outcome: Outcome, tuned: Recipe | None) -> Sheet:
    if outcome.floor:
        return _floor_sheet(recipe, outcome.floor)
    sheet = Sheet("Search", lead="Inconclusive: nothing was certified.")
    if outcome.attempts:
        last = outcome.attempts[-1]
        sheet.lead = verdict.sentence(recipe, last, recipe.model.name, fingerprints.hardware())
        before_s = outcome.startup_s + 2 * outcome.chosen_after_s  # a hurried choice is made again
        sheet.table, sheet.notes = verdict.table(last), verdict.explanations(last, before_s, last.standing.risk / 3)
        if last.verdict == "inconclusive" and ran_too_high(last) and not outcome.has_fixed_rate:
            budget = format_duration(before_s + default_budget_s(recipe, 0.75 * last.qps))
            sheet.notes[-1] = f"It ran too near its limit. With --budget {budget}, the same command tries a lower rate."
    elif outcome.choice:
        needed_s = 2 * outcome.elapsed_s + default_budget_s(recipe, outcome.choice.qps)
        sheet.notes = [
            f"The budget ended before the certification. A pass may take --budget {format_duration(needed_s)}."
        ]
    if outcome.disturbance:
        sheet.lead = f"Inconclusive: nothing could be measured, since {outcome.disturbance}."
        sheet.notes = ["Stop them, or wait until the machine is quiet. The same command resumes the search."]
    if outcome.interrupted or outcome.error:
        sheet.notes = [f"The search was cut short: {outcome.error or 'interrupted'}. The same command resumes it."]
    if not ((choice := outcome.choice) and tuned and tuned.certificate):
        return sheet
    if outcome.breaks_at_qps:
        sheet.lead += f" The SLO is estimated to break at {outcome.breaks_at_qps:.3g} requests/s."
    if peak := outcome.peak_qps:
        sheet.facts["Peak"] = (
            f"tested at {tuned.certificate.times_observed_peak:g}× the trace's peak of {peak:.3g} requests/s; "
            f"estimated to break at {outcome.breaks_at_qps / peak:.3g}×"
        )
    changes, before, after = Space.of(recipe).changes(choice.after.settings), choice.before, choice.after
    sheet.facts["Before"] = _side("your recipe", before, outcome)
    gain = f"; {after.qps / before.qps:.2f}×" if before.qps else ""
    sheet.facts["After"] = (
        _side(verdict.describe(changes), after, outcome) + gain
        if changes
        else "the same, since nothing beat it by more than noise"
    )
    if not choice.is_estimated:
        sheet.facts = {"Settings": f"{verdict.describe(changes)}; the budget had no room for a trial"}
    if line := tuned.command_line():
        sheet.facts["Command"] = line
    failed = sum(bool(trial.error) for trial in outcome.trials)
    sheet.facts["Took"] = (
        f"{format_duration(outcome.elapsed_s)}, with the choice made after {format_duration(outcome.chosen_after_s)}; "
        f"trials: {len(outcome.trials)}{f' ({failed} failed)' * bool(failed)}, server starts: {outcome.restarts}"
    )
    sheet.notes += verdict.left_out(outcome.rows_too_long) + choice.advice
    return sheet


def _side(name: str, candidate: Candidate, outcome: Outcome) -> str:
    estimate = f"about {outcome.corrected(candidate.qps):.3g} requests/s" if candidate.qps else "no rate"
    return f"{name} carries {estimate} within the SLOs"


def _floor_sheet(recipe: Recipe, floor: IdleLatency) -> Sheet:
    missed = [slo for slo in recipe.slos if slo.name in floor.missed]
    took = " and ".join(
        f"{slo.metric} {'over ' * floor.cut_short}{milliseconds(floor.measured_s[slo.name])} ms" for slo in missed
    )
    lead = f"Fail: not even an idle server meets {' and '.join(map(str, missed))}. A request alone had at best {took}."
    return Sheet("Search", lead=lead, notes=below_the_floor(recipe, floor))


def _to_json(outcome: Outcome, tuned: Recipe | None, out: Path, report: Path, commands: list[str]) -> dict[str, Any]:
    choice = outcome.choice
    return {
        "version": _FORMAT_VERSION,
        "verdict": outcome.verdict,
        "qps": outcome.attempts[-1].qps if outcome.verdict == "pass" else None,
        "breaks_at_qps": outcome.breaks_at_qps if choice else None,
        "own_breaks_at_qps": outcome.corrected(choice.before.qps) if choice else None,
        "observed_peak_qps": outcome.peak_qps,
        "settings": choice.after.settings if choice else None,
        "command_line": tuned.command_line() if tuned else None,
        "certificate": tuned.certificate.model_dump() if tuned and tuned.certificate else None,
        "recipe": str(out) if tuned else None,
        "report": str(report) if tuned else None,
        "commands": commands,
        "elapsed_s": outcome.elapsed_s,
        "chosen_after_s": outcome.chosen_after_s,
        "server_starts": outcome.restarts,
        "error": outcome.error,
        "disturbance": outcome.disturbance,
        "idle": outcome.floor,
        "trials": [
            {
                "settings": each.settings,
                "qps": each.qps,
                "probes": each.probes,
                "predicted_s": each.predicted_s,
                "error": each.error,
            }
            for each in outcome.trials
        ],
        "attempts": list(map(verdict.to_json, outcome.attempts)),
    }
