"""A search's result: for the terminal and the page, and as JSON."""

from datetime import date
from pathlib import Path
from typing import Any

from tune.tuner.certify import certificate
from tune.tuner.certify.certifier import ran_too_high
from tune.tuner.certify.verify import default_verify_budget_s
from tune.tuner.recipe import destinations, fingerprints
from tune.tuner.recipe.files import Loaded
from tune.tuner.recipe.schema import Recipe
from tune.tuner.recipe.slo import format_duration
from tune.tuner.report import verdict
from tune.tuner.report.output import write_result
from tune.tuner.report.sheet import Sheet
from tune.tuner.report.terminal import milliseconds, print_json, say
from tune.tuner.search.advice import when_out_of_reach
from tune.tuner.search.goal import Candidate
from tune.tuner.search.result import SearchResult
from tune.tuner.search.space import Space
from tune.tuner.search.state import Selection
from tune.tuner.trial.idle_latency import IdleLatency

_FORMAT_VERSION = 2


def deliver_search(
    loaded: Loaded, recipe: Recipe, result: SearchResult, out: Path, report: Path, as_json: bool
) -> None:
    """Writes the tuned recipe, prints the result and writes the HTML report: what matters most comes first."""
    tuned = result.tuned_recipe(recipe)
    commands = certificate.write(tuned, out, say, loaded.files) if tuned else []
    sheet = _sheet(recipe, result, tuned)
    say("")
    sheet.print(stderr=as_json)
    if as_json:
        print_json(_to_json(result, tuned, out, report, commands))
    if tuned:
        from tune.tuner.report import page, search_plots

        about = {"Model": recipe.model.name, "Workload": str(recipe.workload), "Date": date.today().isoformat()}
        text = page.render(sheet, about, search_plots.search_plots(recipe, result))
        write_result(report, text, destinations.sources_of(loaded))
        say(f"Wrote {out}. To serve it, to measure it, and to repeat the test:", stderr=as_json)
        for command in commands:
            say(f"  {command}", "bold", stderr=as_json)


def _sheet(recipe: Recipe, result: SearchResult, tuned: Recipe | None) -> Sheet:
    if result.out_of_reach:
        return _out_of_reach_sheet(recipe, result.out_of_reach)
    sheet = Sheet("Search", lead=_lead(recipe, result), notes=_why_no_pass(recipe, result))
    if result.attempts:
        sheet.table = verdict.table(result.attempts[-1])
    if result.selection and tuned:
        if result.breaks_at_qps:
            sheet.lead += f" The SLO is estimated to break at {result.breaks_at_qps:.3g} requests/s."
        sheet.facts = _facts(recipe, result, result.selection, tuned)
        sheet.notes += verdict.rows_left_out(result.rows_too_long) + result.selection.advice
    return sheet


def _lead(recipe: Recipe, result: SearchResult) -> str:
    if result.disturbance:
        return f"Inconclusive: nothing could be measured, since {result.disturbance}."
    if result.attempts:
        return verdict.sentence(recipe, result.attempts[-1], recipe.model.name, fingerprints.hardware())
    return "Inconclusive: nothing was certified."


def _why_no_pass(recipe: Recipe, result: SearchResult) -> list[str]:
    """Returns what stood in the way of a pass, and what to do next."""
    if result.interrupted or result.error:
        return [f"The search was cut short: {result.error or 'interrupted'}. The same command resumes it."]
    if result.disturbance:
        return ["Stop them, or wait until the machine is quiet. The same command resumes the search."]
    if result.attempts:
        last = result.attempts[-1]
        setup_s = result.startup_s + 2 * result.chosen_after_s  # a hurried selection is made again
        notes = verdict.explanations(last, setup_s, retry_risk=last.slo_result.risk / 3)
        if last.verdict == "inconclusive" and ran_too_high(last) and not result.has_fixed_rate:
            budget = format_duration(setup_s + default_verify_budget_s(recipe, 0.75 * last.qps))
            notes[-1] = f"It ran too near its limit. With --budget {budget}, the same command tries a lower rate."
        return notes
    if result.selection:
        needed_s = 2 * result.elapsed_s + default_verify_budget_s(recipe, result.selection.qps)
        return [f"The budget ended before the certification. A pass may take --budget {format_duration(needed_s)}."]
    return []


def _facts(recipe: Recipe, result: SearchResult, selection: Selection, tuned: Recipe) -> dict[str, str]:
    assert tuned.certificate
    before, after = selection.before, selection.after
    changes = Space.of(recipe).changes(after.settings)
    facts = {}
    if selection.is_estimated:
        if result.peak_qps:
            facts["Peak"] = (
                f"tested at {tuned.certificate.times_observed_peak:g}× the trace's peak of {result.peak_qps:.3g} "
                f"requests/s; estimated to break at {result.breaks_at_qps / result.peak_qps:.3g}×"
            )
        facts["Before"] = _describe_capacity("your recipe", before, result)
        if changes:
            gain = f"; {after.qps / before.qps:.2f}×" if before.qps else ""
            facts["After"] = _describe_capacity(verdict.describe_changes(changes), after, result) + gain
        else:
            facts["After"] = "the same, since nothing beat it by more than noise"
    else:
        facts["Settings"] = f"{verdict.describe_changes(changes)}; the budget had no room for a trial"
    if command_line := tuned.command_line():
        facts["Command"] = command_line
    num_failed = sum(bool(trial.error) for trial in result.trials)
    failed = f" ({num_failed} failed)" if num_failed else ""
    facts["Took"] = (
        f"{format_duration(result.elapsed_s)}, with the choice made after {format_duration(result.chosen_after_s)}; "
        f"trials: {len(result.trials)}{failed}, server starts: {result.server_starts}"
    )
    return facts


def _describe_capacity(name: str, candidate: Candidate, result: SearchResult) -> str:
    estimate = f"about {result.corrected(candidate.qps):.3g} requests/s" if candidate.qps else "no rate"
    return f"{name} carries {estimate} within the SLOs"


def _out_of_reach_sheet(recipe: Recipe, idle_latency: IdleLatency) -> Sheet:
    missed = [slo for slo in recipe.slos if slo.name in idle_latency.missed]
    over = "over " if idle_latency.cut_short else ""
    took = " and ".join(f"{slo.metric} {over}{milliseconds(idle_latency.measured_s[slo.name])} ms" for slo in missed)
    lead = f"Fail: not even an idle server meets {' and '.join(map(str, missed))}. A request alone had at best {took}."
    return Sheet("Search", lead=lead, notes=when_out_of_reach(recipe, idle_latency))


def _to_json(
    result: SearchResult, tuned: Recipe | None, out: Path, report: Path, commands: list[str]
) -> dict[str, Any]:
    selection = result.selection
    return {
        "version": _FORMAT_VERSION,
        "verdict": result.verdict,
        "qps": result.attempts[-1].qps if result.verdict == "pass" else None,
        "breaks_at_qps": result.breaks_at_qps if selection else None,
        "own_breaks_at_qps": result.corrected(selection.before.qps) if selection else None,
        "observed_peak_qps": result.peak_qps,
        "settings": selection.after.settings if selection else None,
        "command_line": tuned.command_line() if tuned else None,
        "certificate": tuned.certificate.model_dump() if tuned and tuned.certificate else None,
        "recipe": str(out) if tuned else None,
        "report": str(report) if tuned else None,
        "commands": commands,
        "elapsed_s": result.elapsed_s,
        "chosen_after_s": result.chosen_after_s,
        "server_starts": result.server_starts,
        "error": result.error,
        "disturbance": result.disturbance,
        "idle": result.out_of_reach,
        "trials": [
            {
                "settings": each.settings,
                "qps": each.qps,
                "probes": each.probes,
                "predicted_s": each.predicted_s,
                "error": each.error,
            }
            for each in result.trials
        ],
        "attempts": list(map(verdict.to_json, result.attempts)),
    }
