"""What a search or a verification shows while it runs."""

import math
import time

from rich.live import Live
from rich.text import Text

from tune.tuner.certify.attempt import Attempt
from tune.tuner.certify.sequential_test import SloResult
from tune.tuner.recipe.slo import format_duration
from tune.tuner.report.terminal import console, milliseconds, say
from tune.tuner.report.verdict import describe
from tune.tuner.search.space import Settings
from tune.tuner.search.study import Trial

_LOGGED_EVERY_S, _REDRAWN_EVERY_S = 30.0, 1.0


def show_budget(flag: str | None, budget_s: float) -> None:
    say(f"Budget: {flag or f'{format_duration(budget_s)} at most, which --budget changes'}")


class Progress:
    """On a terminal, the standing of a certification is one line that changes. In a log it is a line now and then."""

    def __init__(self, start: float) -> None:
        self._start = self._shown = start
        self._live = Live(
            console=console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def stage(self, text: str) -> None:
        self.close()
        self._shown = time.monotonic()
        say(f"{self._clock()} {text}", "bold")

    def note(self, text: str) -> None:
        say(f"  {text}")

    def tried(self, number: int, trial: Trial, changes: Settings) -> None:
        self.note(
            f"Trial {number}, {describe(changes)}:" + ("" if trial.error else f" about {trial.qps:.3g} requests/s")
        )
        if trial.error:
            say(f"    failed: {trial.error}", "red")
        for probe in trial.probes:
            verdict = "met" if probe.met else "missed" if probe.strain > 1 or probe.stopped_early else "fell behind"
            figures = ", ".join(f"{name} {milliseconds(value)} ms" for name, value in probe.measured_s.items())
            early = ", stopped early" * probe.stopped_early
            say(f"    at {probe.qps:.3g}/s: {verdict} ({figures}; {probe.requests} requests{early})")

    def looked(self, qps: float, standing: SloResult) -> None:
        live = self._live.console.is_terminal
        if time.monotonic() < self._shown + (_REDRAWN_EVERY_S if live else _LOGGED_EVERY_S):
            return
        self._shown = time.monotonic()
        needed = standing.requests_needed(usage=max(each.usage for each in standing.evidence))
        outlook = f"a pass would take about {needed:,.0f}" if math.isfinite(needed) else "too many for a pass so far"
        line = f"{self._clock()} {standing.requests:,} requests, {standing.late_requests:,} late; {outlook}"
        if live:
            self._live.start()
            self._live.update(Text(line), refresh=True)
        else:
            say(line)

    def attempted(self, attempt: Attempt) -> None:
        self.close()
        outcome: str = "too close to the limit" if attempt.given_up else attempt.verdict
        outcome = f"this does not count, since {attempt.disturbance}" if attempt.disturbance else outcome
        self.note(f"{attempt.standing.late_requests:,} of {attempt.standing.requests:,} requests were late: {outcome}")

    def close(self) -> None:
        self._live.stop()

    def _clock(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._start), 60)
        return f"[{minutes}:{seconds:02}]"
