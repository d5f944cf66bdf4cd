"""What a search or a verification shows while it runs."""

import math
import time

from rich.live import Live
from rich.text import Text

from tune.tuner.certify.attempt import Attempt
from tune.tuner.certify.sequential_test import SloResult
from tune.tuner.recipe.slo import format_duration
from tune.tuner.report.terminal import console, milliseconds, say
from tune.tuner.report.verdict import describe_changes, outcome_of
from tune.tuner.search.state import Trial
from tune.tuner.trial.probe import Probe
from tune.tuner.trial.settings import Settings

_LOG_INTERVAL_S = 30.0
_REDRAW_INTERVAL_S = 1.0


def show_budget(flag: str | None, budget_s: float) -> None:
    say(f"Budget: {flag or f'{format_duration(budget_s)} at most, which --budget changes'}")


class SearchProgress:
    """The observer that prints the progress of a search or a verification to stderr.

    On a terminal, a running attempt is one line that changes. In a log it is a line now and then.
    """

    def __init__(self, start: float) -> None:
        self._start = start
        self._shown_at = start
        self._live = Live(
            console=console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def phase_started(self, title: str) -> None:
        self.close()
        self._shown_at = time.monotonic()
        say(f"{self._clock()} {title}", "bold")

    def note(self, text: str) -> None:
        say(f"  {text}")

    def trial_ended(self, number: int, trial: Trial, changes: Settings) -> None:
        title = f"Trial {number}, {describe_changes(changes)}:"
        if trial.error:
            self.note(title)
            say(f"    failed: {trial.error}", "red")
        elif trial.predicted_s:  # its estimate is the simulator's, which later trials will still correct
            self.note(title)
        else:
            self.note(f"{title} about {trial.qps:.3g} requests/s")
        for probe in trial.probes:
            say(f"    {_describe_probe(probe)}")

    def attempt_progressed(self, slo_result: SloResult) -> None:
        is_terminal = self._live.console.is_terminal
        if time.monotonic() < self._shown_at + (_REDRAW_INTERVAL_S if is_terminal else _LOG_INTERVAL_S):
            return
        self._shown_at = time.monotonic()
        needed = slo_result.requests_needed_at_this_usage()
        outlook = f"a pass would take about {needed:,.0f}" if math.isfinite(needed) else "too many for a pass so far"
        line = f"{self._clock()} {slo_result.requests:,} requests, {slo_result.late_requests:,} late; {outlook}"
        if is_terminal:
            self._live.start()
            self._live.update(Text(line), refresh=True)
        else:
            say(line)

    def attempt_ended(self, attempt: Attempt) -> None:
        self.close()
        outcome = f"this does not count, since {attempt.disturbance}" if attempt.disturbance else outcome_of(attempt)
        slo_result = attempt.slo_result
        self.note(f"{slo_result.late_requests:,} of {slo_result.requests:,} requests were late: {outcome}")

    def close(self) -> None:
        """Removes the changing line."""
        self._live.stop()

    def _clock(self) -> str:
        minutes, seconds = divmod(int(time.monotonic() - self._start), 60)
        return f"[{minutes}:{seconds:02}]"


def _describe_probe(probe: Probe) -> str:
    if probe.met:
        outcome = "met"
    elif probe.strain > 1 or probe.stopped_early:
        outcome = "missed"
    else:
        outcome = "fell behind"
    figures = ", ".join(f"{name} {milliseconds(seconds)} ms" for name, seconds in probe.measured_s.items())
    early = ", stopped early" if probe.stopped_early else ""
    return f"at {probe.qps:.3g}/s: {outcome} ({figures}; {probe.requests} requests{early})"
