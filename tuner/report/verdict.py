"""An attempt at a certificate, in words, as a table and as JSON."""

import math
from typing import Any

from tune.tuner.certify.attempt import Attempt
from tune.tuner.certify.sequential_test import CONFIDENCE
from tune.tuner.certify.verify import Verified
from tune.tuner.recipe.schema import Recipe
from tune.tuner.recipe.slo import format_duration
from tune.tuner.report.sheet import Sheet
from tune.tuner.report.terminal import milliseconds, print_json
from tune.tuner.search.space import Settings

_FORMAT_VERSION = 1
_START_S = 30  # of a command, apart from its server


def describe(changes: Settings) -> str:
    return " ".join(f"{name}={value}" for name, value in changes.items()) or "your recipe"


def sentence(recipe: Recipe, attempt: Attempt, model: str, hardware: str) -> str:
    failed = [slo for slo in recipe.slos if attempt.verdicts[slo.name] == "fail"]
    slos = " and ".join(map(str, failed or recipe.slos))
    load = str(recipe.workload)
    asked = recipe.workload.output_len * recipe.workload.length_scale
    if attempt.output_len and (recipe.workload.dataset != "random" or attempt.output_len < 0.9 * asked):
        load += f"; served {attempt.input_len:,.0f} tokens in and {attempt.output_len:,.0f} out on average"
    claim = f"{slos} at {attempt.qps:g} requests/s ({load}) on {hardware}."
    return {
        "pass": f"Pass: with {CONFIDENCE:.0%} confidence, {model} meets {claim}",
        "fail": f"Fail: with {CONFIDENCE:.0%} confidence, {model} misses {claim}",
        "inconclusive": f"Inconclusive: it is not shown whether {model} meets {claim}",
    }[attempt.verdict]


def table(attempt: Attempt) -> list[list[str]]:
    rows = [["SLO", "verdict", "ms", "samples", "late", "allowed", "independent"]]
    for each in attempt.standing.evidence:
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


def left_out(rows: int) -> list[str]:
    return [f"{rows:,} rows of the workload exceed the context, and were left out."] * bool(rows)


def explanations(attempt: Attempt, before_s: float, retry_risk: float | None = None) -> list[str]:
    """Says why there is no pass. The next command takes `before_s` until it certifies, and then has `retry_risk`."""
    standing = attempt.standing
    lines = [
        f"{standing.failed_requests:,} requests failed, and count as late. The first: {attempt.first_error}"
    ] * bool(attempt.first_error)
    if attempt.verdict != "inconclusive":
        return lines
    if attempt.disturbance:
        return [*lines, f"The run does not count, because {attempt.disturbance}. Repeat it on a quiet machine."]
    if unsampled := [each.slo.name for each in standing.evidence if standing.requests and not each.samples]:
        return [*lines, f"{unsampled[0]} has no samples, because every answer came in one piece."]
    if standing.overloaded:
        return [*lines, "The queue kept growing, so this rate cannot be kept up."]
    if not math.isfinite(needed := standing.requests_needed()):
        return [*lines, "It ran so near its limit that more time would hardly bring a pass. Try a lower rate."]
    more_s = max(needed - standing.requests, 0.2 * standing.requests) / attempt.pace
    budget_s = max(standing.requests_needed(retry_risk), 1.2 * standing.requests) / attempt.pace + _START_S + before_s
    return [
        *lines,
        f"A pass would take about {format_duration(more_s)} longer than these {standing.requests:,} requests did. "
        f"Run the same command with --budget {format_duration(budget_s)}.",
    ]


def deliver(recipe: Recipe, verified: Verified, as_json: bool) -> None:
    attempt = verified.attempt
    lead = sentence(recipe, attempt, verified.model, verified.place)
    notes = left_out(verified.rows_too_long) + explanations(attempt, verified.startup_s)
    Sheet("Verification", table=table(attempt), notes=notes, lead=lead).print(stderr=as_json)
    if as_json:
        print_json({"version": _FORMAT_VERSION, "kind": "verify", "model_id": verified.model} | to_json(attempt))


def to_json(attempt: Attempt) -> dict[str, Any]:
    standing = attempt.standing
    return {
        "verdict": attempt.verdict,
        "qps": attempt.qps,
        "confidence": CONFIDENCE,
        "risk": standing.risk,
        "requests": standing.requests,
        "late_requests": standing.late_requests,
        "failed_requests": standing.failed_requests,
        "requests_needed": standing.requests if attempt.verdict == "pass" else standing.requests_needed(),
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
            for each in standing.evidence
        },
    }
