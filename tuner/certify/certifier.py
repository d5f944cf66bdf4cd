"""Takes settings through attempts on a real server, at the rates that a ladder chooses, until it or the time ends."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tune.tuner.certify.attempt import Attempt, CertifyObserver, fresh_seed, run_attempt
from tune.tuner.certify.rates import RateLadder, Rung
from tune.tuner.recipe.schema import Recipe
from tune.tuner.trial.outside_load import wait_for_quiet
from tune.tuner.trial.server import TrialServer
from tune.tuner.trial.settings import Settings
from tune.tuner.workload.traffic import Traffic


@dataclass(frozen=True, kw_only=True)
class Certifier:
    """Runs the attempts of one search."""

    trial_server: TrialServer
    traffic: Traffic
    recipe: Recipe
    save_history: Callable[[], None]  # called after each change to the ladder's
    observer: CertifyObserver
    deadline: float

    def attempts(self, settings: Settings, ladder: RateLadder) -> Iterator[Attempt]:
        """Yields each attempt as it ends."""
        while (left_s := self.deadline - time.monotonic() - self.trial_server.restart_s(settings, exactly=True)) > 0:
            rung = ladder.next_rung(left_s)
            if rung is None:
                return
            self.save_history()  # before the attempt, so that killing the command does not win its risk back
            attempt = self._attempt(settings, rung, ladder)
            ladder.record(attempt)
            self.save_history()  # at once, so that a search that is interrupted now does not repeat the rate
            yield attempt
            self.observer.attempt_ended(attempt)
            if attempt.interrupted or (attempt.disturbance and not self._wait_to_repeat(attempt)):
                return

    def _attempt(self, settings: Settings, rung: Rung, ladder: RateLadder) -> Attempt:
        self.observer.phase_started(f"Certifying at {rung.qps:g} requests/s")
        return run_attempt(
            self.trial_server.serve(settings, exactly=True),
            self.traffic,
            self.recipe.slos,
            qps=rung.qps,
            risk=rung.risk,
            seed=fresh_seed(),
            deadline=self.deadline,
            is_paced=self.recipe.changed(settings).scheduler.policy == "slo",
            on_progress=self.observer.attempt_progressed,
            should_give_up=lambda so_far: ladder.should_give_up(so_far, self.deadline - time.monotonic()),
        )

    def _wait_to_repeat(self, disturbed: Attempt) -> bool:
        """Waits for quiet. Returns whether there is then time to repeat the attempt."""
        latest_start = self.deadline - disturbed.duration_s
        is_quiet = wait_for_quiet(latest_start)
        return is_quiet and time.monotonic() < latest_start
