"""The search loop: shortlist settings, run trials, select a winner, certify it."""

import time

from msgspec.structs import replace

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.certify.certifier import Certifier
from tune.tuner.certify.rates import RateLadder
from tune.tuner.search.goal import Candidate
from tune.tuner.search.result import SearchResult
from tune.tuner.search.state import Selection, Trial
from tune.tuner.search.strategy import SearchContext, SearchStrategy
from tune.tuner.search.study import Proposal
from tune.tuner.trial.idle_latency import OutOfReach
from tune.tuner.trial.outside_load import Disturbed
from tune.tuner.workload.traffic import Traffic

_PROPOSALS_PER_BATCH = 3  # a batch is ordered so as to share restarts
_MAX_DISMISSED_IN_A_ROW = 20  # after so many proposals that are not worth a trial, the space counts as exhausted
_LAST_SHARE = 0.1  # of the budget, which even the recipe's own trial leaves for choosing
_MARGIN_IF_INTERRUPTED = 1.2  # single trials cannot tell closer capacities apart


def run_search(
    context: SearchContext, strategy: SearchStrategy, test_traffic: Traffic | None, start: float, end: float
) -> SearchResult:
    """Selects settings, and certifies them if there is `test_traffic`. Ctrl-C or a late failure keeps what is found."""
    study = context.study
    result = SearchResult(
        trials=study.trials, has_fixed_rate=bool(context.goal.qps), loss_text=context.formats.text_name
    )
    try:
        result.selection = study.state.selection or _select(context, strategy, end)
        result.selection = study.state.selection = _with_loss(context, result.selection)
        study.save_state()
        result.chosen_after_s = time.monotonic() - start
        if test_traffic:
            _certify(context, result, test_traffic, end)
    except OutOfReach as error:
        result.out_of_reach = error.idle_latency
    except Disturbed as error:
        result.disturbance = str(error)
    except KeyboardInterrupt:
        result.interrupted = True
        result.selection = result.selection or _best_so_far(context)
    except (ConfigError, EngineError) as error:
        if not result.selection:
            raise
        result.error = str(error)
    return result


def _select(context: SearchContext, strategy: SearchStrategy, end: float) -> Selection:
    """Tries the strategy's shortlist, and then Optuna's proposals for as long as time and promising settings last."""
    shortlist = strategy.shortlist(end)
    context.observer.phase_started("Measuring")
    trials_deadline = end - strategy.reserved_s(end)
    if context.space.own in shortlist:  # it gets its trial, even at the cost of the certification
        _run_trials(
            context, strategy, [Proposal(context.space.own)], max(trials_deadline, end - _LAST_SHARE * context.budget_s)
        )
    proposals = [Proposal(settings) for settings in shortlist]
    while proposals:
        had_time_for_all = _run_trials(context, strategy, proposals, trials_deadline)
        if not (had_time_for_all and strategy.has_more_to_find()):
            break
        proposals = _next_proposals(context, strategy, trials_deadline)

    context.observer.phase_started("Choosing")
    return strategy.select(trials_deadline, end)


def _with_loss(context: SearchContext, selection: Selection) -> Selection:
    return replace(selection, loss=context.formats.loss_of(selection.after.settings))


def _certify(context: SearchContext, result: SearchResult, traffic: Traffic, end: float) -> None:
    """Adds the winner's attempts to the result. If a winner that saves cores fails, its fallback takes its place."""
    study = context.study
    certifier = Certifier(
        trial_server=context.trial_server,
        traffic=traffic,
        recipe=context.recipe,
        save_history=study.save_state,
        observer=context.observer,
        deadline=end,
    )
    while True:
        selection = result.selection
        assert selection
        history = study.state.attempt_history
        estimate_qps = selection.after.qps or 2 * selection.qps
        result.ladder = RateLadder(history, selection.qps, estimate_qps, is_fixed=bool(context.goal.qps))
        result.attempts = [history.best_pass] if history.best_pass else []
        for attempt in certifier.attempts(selection.after.settings, result.ladder):
            result.attempts.append(attempt)
            result.interrupted = attempt.interrupted
        if result.verdict != "fail" or not selection.fallback:
            return
        context.observer.note("So few cores are not enough. Trying as many as your recipe has.")
        result.selection = study.state.selection = replace(selection, after=selection.fallback, fallback=None)
        study.save_state()


def _run_trials(context: SearchContext, strategy: SearchStrategy, proposals: list[Proposal], deadline: float) -> bool:
    """Runs the proposals, first those that need no restart. Returns False if time ran out for at least one."""
    waiting = list(proposals)
    had_time_for_all = True
    while waiting:
        proposal = min(waiting, key=lambda each: context.trial_server.restart_s(each.settings))
        waiting.remove(proposal)
        if context.study.trial_of(proposal.settings):
            context.study.drop(proposal)
            continue
        try:
            trial = strategy.run_trial(proposal.settings, deadline)
        except (ConfigError, EngineError) as error:
            trial = Trial(settings=proposal.settings, error=str(error))
        if trial:
            context.record_trial(proposal, trial)
        else:
            context.study.drop(proposal)
            had_time_for_all = False
    return had_time_for_all


def _next_proposals(context: SearchContext, strategy: SearchStrategy, deadline: float) -> list[Proposal]:
    """Asks Optuna for a batch of settings that are worth a trial. It is told the expected capacity of all others."""
    study = context.study
    batch: list[Proposal] = []
    num_dismissed = 0
    while len(batch) < _PROPOSALS_PER_BATCH and num_dismissed < _MAX_DISMISSED_IN_A_ROW and time.monotonic() < deadline:
        proposal = study.propose()
        if any(each.settings == proposal.settings for each in batch):
            study.drop(proposal)
            num_dismissed += 1
            continue
        earlier = study.trial_of(proposal.settings)
        expected_qps = earlier.qps if earlier else strategy.capacity_if_not_worth_a_trial(proposal.settings)
        if expected_qps is None:
            batch.append(proposal)
            num_dismissed = 0
        else:
            study.tell(proposal, expected_qps)
            num_dismissed += 1
    return batch


def _best_so_far(context: SearchContext) -> Selection | None:
    """Selects from the finished trials alone, after Ctrl-C. Returns None unless the recipe's own is among them."""
    tried = [
        Candidate(trial.settings, trial.qps)
        for trial in context.study.trials
        if trial.qps and context.formats.allows(trial.settings)
    ]
    own = next((each for each in tried if each.settings == context.space.own), None)
    if own is None:
        return None
    best = max(tried, key=context.goal.rank)
    winner = best if context.goal.beats(best, own, _MARGIN_IF_INTERRUPTED) else own
    return _with_loss(context, Selection(before=own, after=winner, qps=context.goal.qps or winner.qps / 2))
