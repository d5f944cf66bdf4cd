"""What a search has found, and the tuned recipe that follows from it."""

from dataclasses import dataclass, field
from datetime import date

from tune.tuner.bench.metrics import round_down
from tune.tuner.certify.attempt import Attempt
from tune.tuner.certify.certifier import ran_too_high, rate_with_usage
from tune.tuner.certify.sequential_test import CONFIDENCE
from tune.tuner.recipe import fingerprints
from tune.tuner.recipe.schema import Certificate, Recipe, Verdict
from tune.tuner.search.state import Selection, Trial
from tune.tuner.trial.idle_latency import IdleLatency
from tune.tuner.workload.traffic import TrafficSplit


@dataclass(kw_only=True)
class SearchResult:
    """The result of one `tune search`. It is filled in as the search goes, so one that is cut short has a part."""

    trials: list[Trial]
    has_fixed_rate: bool
    selection: Selection | None = None
    attempts: list[Attempt] = field(default_factory=list)
    traffic_split: TrafficSplit | None = None
    rows_too_long: int = 0  # of the workload, which exceed the context
    # What it took:
    startup_s: float = 0.0  # of one server
    server_starts: int = 0
    chosen_after_s: float = 0.0
    elapsed_s: float = 0.0
    # Why it ended early:
    out_of_reach: IdleLatency | None = None  # the idle server's latencies, which miss an SLO
    disturbance: str | None = None  # the outside load that left it nothing to choose by
    error: str | None = None
    interrupted: bool = False

    @property
    def verdict(self) -> Verdict:
        if self.out_of_reach:
            return "fail"
        return self.attempts[-1].verdict if self.attempts else "inconclusive"

    @property
    def is_final(self) -> bool:
        """Whether nothing is left to resume. One that is cut short after a failure has a lower rate to try."""
        is_cut_short = self.interrupted or self.error is not None
        return self.verdict == "pass" or (self.verdict == "fail" and not is_cut_short)

    @property
    def peak_qps(self) -> float | None:
        return self.traffic_split.peak_qps if self.traffic_split else None

    @property
    def breaks_at_qps(self) -> float:
        """The winner's estimated capacity: no lower than a rate that passed, and no higher than one that failed."""
        qps = self.corrected(self.selection.after.qps) if self.selection else 0.0
        if not (qps and self.attempts) or self.verdict == "inconclusive":
            return qps
        tested_qps = self.attempts[-1].qps
        return max(qps, tested_qps) if self.verdict == "pass" else min(qps, tested_qps)

    def corrected(self, estimated_qps: float) -> float:
        """Lowers an estimate of capacity by what the certification showed.

        If that had to step down, or ran near the limit, all estimates were too high by as much.
        """
        if not (self.selection and self.attempts):
            return estimated_qps
        last = self.attempts[-1]
        factor = min(1.0, last.qps / round_down(self.selection.qps))
        if ran_too_high(last) and self.selection.after.qps:
            capacity = rate_with_usage(1.0, last.qps, last.wall_qps, last.slo_result)
            factor = min(factor, capacity / self.selection.after.qps)
        return estimated_qps * factor

    def tuned_recipe(self, recipe: Recipe) -> Recipe | None:
        """Returns the recipe with the winner's settings and a certificate, whatever its verdict."""
        if not self.selection:
            return None
        settings = self.selection.after.settings
        # An external server's lists of values all become the chosen ones. Otherwise only what differs is written.
        if not recipe.external:
            settings = {name: value for name, value in settings.items() if value != recipe.get(name)}
        tuned = recipe.changed(settings)
        last = self.attempts[-1] if self.attempts else None
        qps = last.qps if last else round_down(self.selection.qps)
        times_peak = self.traffic_split.times_peak(qps) if self.traffic_split else None
        certificate = Certificate(
            verdict=self.verdict,
            qps=qps,
            requests=last.slo_result.requests if last else 0,
            late_requests=last.slo_result.late_requests if last else 0,
            confidence=CONFIDENCE,
            slos=last.verdicts if last else dict.fromkeys(tuned.slo, "inconclusive"),
            breaks_at_qps=float(f"{self.breaks_at_qps:.3g}") or None,
            times_observed_peak=times_peak and float(f"{times_peak:.3g}"),
            date=date.today().isoformat(),
            fingerprints=fingerprints.of(tuned),
        )
        return tuned.model_copy(update={"certificate": certificate})
