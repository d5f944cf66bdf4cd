"""Number formats in a search: measures what each loses against the recipe's own, and says which may be chosen."""

import functools
import json
import time

from tune.tuner.recipe.schema import Recipe
from tune.tuner.search.space import FORMAT_KNOBS, Space
from tune.tuner.search.study import Study
from tune.tuner.trial import loss
from tune.tuner.trial.loss import Loss
from tune.tuner.trial.server_under_test import ServerUnderTest
from tune.tuner.trial.settings import Settings
from tune.tuner.workload.traffic import Traffic

# The shares of the budget in which the recipe's own model scores text: just for the report, or for a decision.
_SHARE_TO_REPORT = 0.007
_SHARE_TO_DECIDE = 0.03


class Formats:
    """The losses of a search's formats. `max_loss` is the rise in perplexity up to which one may be chosen."""

    def __init__(
        self, recipe: Recipe, space: Space, study: Study, traffic: Traffic, *, max_loss: float | None, budget_s: float
    ) -> None:
        self._space = space
        self._study = study
        self._traffic = traffic
        self._max_loss = max_loss
        has_real_weights = not recipe.external and recipe.model.load_format != "dummy"
        self._has_perplexity = has_real_weights and recipe.workload.generates
        self._scoring_s = budget_s * (_SHARE_TO_REPORT if max_loss is None else _SHARE_TO_DECIDE)

    @property
    def text_name(self) -> str:
        return "the workload's text" if self._workload_passages else "a built-in sample of text"

    def changes(self, settings: Settings) -> Settings:
        """Returns the settings' formats that are not the recipe's."""
        return {name: value for name, value in self._space.changes(settings).items() if name in FORMAT_KNOBS}

    def loss_of(self, settings: Settings) -> Loss | None:
        return self._study.state.losses.get(self._key(settings))

    def allows(self, settings: Settings) -> bool:
        """Whether the settings may win. Without `max_loss`, a format may only if search.space lists it."""
        changes = self.changes(settings)
        if self._max_loss is None or not changes:
            return all(value in self._space.choices[name] for name, value in changes.items())
        measured = self.loss_of(settings)
        return measured is not None and measured.perplexity_rise <= self._max_loss

    def measure(self, settings: Settings, server: ServerUnderTest, deadline: float) -> None:
        """Scores text on a server with these settings, unless that is done. The recipe's own format must come first."""
        state = self._study.state
        if not self._has_perplexity or not self._has_other_formats:
            return
        passages = self._workload_passages or loss.built_in_passages()
        if not self.changes(settings):
            if state.own_scores is None:
                state.own_scores = loss.score(
                    server.target, passages, min(deadline, time.monotonic() + self._scoring_s)
                )
        elif state.own_scores and not self.loss_of(settings):
            scores = loss.score(server.target, passages[: state.own_scores.num_passages], deadline)
            if len(scores.logprobs) == len(state.own_scores.logprobs) > 1:  # or else the time ran out
                state.losses[self._key(settings)] = Loss.between(state.own_scores, scores)
        self._study.save_state()
        server.take_timings()  # scoring makes steps slow in a way of its own

    @property
    def _has_other_formats(self) -> bool:
        space = self._space
        return bool(space.smaller_formats) or any(space.choices.get(name, [])[1:] for name in FORMAT_KNOBS)

    @functools.cached_property
    def _workload_passages(self) -> list[str] | None:
        return loss.workload_passages(self._traffic.samples(0))

    def _key(self, settings: Settings) -> str:
        return json.dumps(self.changes(settings), sort_keys=True)
