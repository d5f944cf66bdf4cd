"""An attempt at a certificate, in words, as a table and as JSON."""

import math
from typing import Any

from tune.tuner.certify.attempt import Attempt
from tune.tuner.certify.sequential_test import CONFIDENCE
from tune.tuner.certify.verify import Verification, lead_in_allowance_s
from tune.tuner.recipe.schema import Recipe
from tune.tuner.recipe.slo import format_duration
from tune.tuner.report.sheet import Sheet
from tune.tuner.report.terminal import milliseconds, print_json
from tune.tuner.trial.settings import Settings

_FORMAT_VERSION = 1
_COMMAND_OVERHEAD_S = 30  # what a suggested budget allows for the command itself, apart from its server


TABLE_LEGEND = (
    "A sample is a request, or for ITL a gap between tokens. Late samples come in bursts, so they are worth only as "
    "many independent ones as the last column says."
)


def describe_changes(changes: Settings) -> str:
    return " ".join(f"{name}={value}" for name, value in changes.items()) or "your recipe"


def sentence(recipe: Recipe, attempt: Attempt, model: str, tested_on: str) -> str:
    """States the verdict with all that it applies to."""
    failed = [slo for slo in recipe.slos if attempt.verdicts[slo.name] == "fail"]
    slos = " and ".join(map(str, failed or recipe.slos))
    load = str(recipe.workload)
    asked_output_len = recipe.workload.output_len * recipe.workload.length_scale
    lengths_are_as_stated = recipe.workload.dataset == "random" and attempt.mean_output_len >= 0.9 * asked_output_len
    if attempt.mean_output_len and not lengths_are_as_stated:
        load += f"; served {attempt.mean_input_len:,.0f} tokens in and {attempt.mean_output_len:,.0f} out on average"
    claim = f"{slos} at {attempt.qps:g} requests/s ({load}) on {tested_on}."
    return {
        "pass": f"Pass: with {CONFIDENCE:.0%} confidence, {model} meets {claim}",
        "fail": f"Fail: with {CONFIDENCE:.0%} confidence, {model} misses {claim}",
        "inconclusive": f"Inconclusive: it is not shown whether {model} meets {claim}",
    }[attempt.verdict]


def outcome_of(attempt: Attempt) -> str:
    """Says in a few words how an attempt ended."""
    if attempt.disturbance:
        return "disturbed"
    if attempt.verdict != "inconclusive":
        return attempt.verdict
    return "too close to the limit" if attempt.given_up else "undecided"


def table(attempt: Attempt) -> list[list[str]]:
    rows = [["SLO", "verdict", "measured, ms", "samples", "late", "may be late", "independent"]]
    for each in attempt.slo_result.evidence:
        allowed = "-" if each.slo.allowed_share is None else f"{each.slo.allowed_share * each.samples:,.1f}"
        figures = [
            milliseconds(each.measured_s),
            f"{each.samples:,}",
            f"{each.late:,}",
            allowed,
            f"{each.independent:,.0f}",
        ]
        rows.append([str(each.slo), attempt.verdicts[each.slo.name], *figures])
    return rows


def rows_left_out(count: int) -> list[str]:
    return [f"{count:,} rows of the workload exceed the context, and were left out."] if count else []


def explanations(attempt: Attempt, setup_s: float, retry_risk: float | None = None) -> list[str]:
    """Says why there is no pass. The next command takes `setup_s` until it certifies, and then has `retry_risk`."""
    lines = []
    if attempt.first_error:
        num_failed = attempt.slo_result.failed_requests
        lines.append(f"{num_failed:,} requests failed, and count as late. The first: {attempt.first_error}")
    if attempt.verdict == "inconclusive":
        lines.append(_why_inconclusive(attempt, setup_s, retry_risk))
    return lines


def _why_inconclusive(attempt: Attempt, setup_s: float, retry_risk: float | None) -> str:
    slo_result = attempt.slo_result
    requests = slo_result.requests
    if attempt.disturbance:
        return f"The run does not count, because {attempt.disturbance}. Repeat it on a quiet machine."
    for each in slo_result.evidence:
        if requests and not each.samples:
            return f"{each.slo.name} has no samples, because every answer came in one piece."
    if slo_result.overloaded:
        return "The queue kept growing, so this rate cannot be kept up."
    needed = slo_result.requests_needed_at_this_usage()
    if not math.isfinite(slo_result.requests_needed()):
        return "It ran so near its limit that more time would hardly bring a pass. Try a lower rate."
    # Whatever the estimate says, a run that was not enough needs at least a fifth more.
    more_s = max(needed - requests, 0.2 * requests) / attempt.wall_qps
    retry_s = max(slo_result.requests_needed(retry_risk), 1.2 * requests) / attempt.wall_qps
    advice = f"Run the same command with --budget {format_duration(retry_s + _COMMAND_OVERHEAD_S + setup_s)}."
    if not requests:
        return f"The budget ended before any request counted. {advice}"
    return f"A pass would take about {format_duration(more_s)} longer than these {requests:,} requests did. {advice}"


def show_verification(recipe: Recipe, verification: Verification, as_json: bool) -> None:
    attempt = verification.attempt
    lead = sentence(recipe, attempt, verification.model, verification.tested_on)
    setup_s = verification.startup_s + lead_in_allowance_s(recipe)
    notes = [TABLE_LEGEND, *rows_left_out(verification.rows_too_long), *explanations(attempt, setup_s)]
    Sheet("Verification", table=table(attempt), notes=notes, lead=lead).print(stderr=as_json)
    if as_json:
        print_json({"version": _FORMAT_VERSION, "kind": "verify", "model_id": verification.model} | to_json(attempt))


def to_json(attempt: Attempt) -> dict[str, Any]:
    slo_result = attempt.slo_result
    return {
        "verdict": attempt.verdict,
        "qps": attempt.qps,
        "confidence": CONFIDENCE,
        "risk": slo_result.risk,
        "requests": slo_result.requests,
        "late_requests": slo_result.late_requests,
        "failed_requests": slo_result.failed_requests,
        "requests_needed": slo_result.requests if attempt.verdict == "pass" else slo_result.requests_needed(),
        "duration_s": attempt.duration_s,
        "disturbance": attempt.disturbance,
        "slos": {
            each.slo.name: {
                "verdict": attempt.verdicts[each.slo.name],
                "limit_s": each.slo.limit_s,
                "measured_s": each.measured_s,
                "samples": each.samples,
                "late": each.late,
                "independent": each.independent,
            }
            for each in slo_result.evidence
        },
    }
