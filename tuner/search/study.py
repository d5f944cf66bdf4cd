"""A search's memory: an Optuna study in SQLite, from which the same command resumes."""

import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import TrialState

from tune.engine.errors import ConfigError
from tune.tuner.search.space import Space
from tune.tuner.search.state import FORMAT_VERSION, SearchState, Trial, variant_key
from tune.tuner.simulate.calibration import calibration_from
from tune.tuner.storage.home import home
from tune.tuner.trial.settings import Settings

_STUDY_NAME = "tune"
_STATE_ATTRIBUTE = "state"  # of Optuna's study, which holds the SearchState
_TRIAL_ATTRIBUTE = "trial"  # of an Optuna trial, which holds the Trial if the settings ran for real


@dataclass(frozen=True)
class Proposal:
    """Settings that are to be evaluated."""

    settings: Settings
    optuna_trial: optuna.Trial | None = None  # if it was Optuna that proposed them


class Study:
    """The stored trials and state of one search, and the Optuna sampler that proposes settings from them.

    Optuna maximises the capacity, under the constraint that it reaches `min_qps`. A trial is on disk as soon as it is
    told. Whoever changes `state` calls `save_state`.
    """

    def __init__(self, study: optuna.Study, state: SearchState, space: Space, min_qps: float, seed: int) -> None:
        earlier = study.get_trials(deepcopy=False)
        self.state = state
        self.is_resumed = bool(earlier) or state != SearchState()
        self.trials = [
            msgspec.convert(_with_every_knob(each.user_attrs[_TRIAL_ATTRIBUTE], space), Trial)
            for each in earlier
            if _TRIAL_ATTRIBUTE in each.user_attrs
        ]
        self._study = study
        self._space = space
        self._min_qps = min_qps
        self._distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(values) for name, values in space.choices.items()
        }
        study.sampler = optuna.samplers.TPESampler(n_startup_trials=3, seed=seed + len(earlier))
        for each in earlier:
            if each.state == TrialState.RUNNING:  # its command was killed
                study.tell(each.number, state=TrialState.FAIL)
        self.save_state()

    def save_state(self) -> None:
        self._study.set_user_attr(_STATE_ATTRIBUTE, msgspec.to_builtins(self.state))

    def trial_of(self, settings: Settings) -> Trial | None:
        return next((trial for trial in self.trials if trial.settings == settings), None)

    def propose(self) -> Proposal:
        optuna_trial = self._study.ask(self._distributions)
        return Proposal({name: optuna_trial.params[name] for name in self._distributions}, optuna_trial)

    def tell(self, proposal: Proposal, qps: float, trial: Trial | None = None) -> None:
        """Records the capacity of some settings. Without a trial, it is a prediction. A failed trial's is 0."""
        attributes = {_TRIAL_ATTRIBUTE: msgspec.to_builtins(trial)} if trial else {}
        # Optuna takes a positive value for a violated constraint. A capacity of 0 violates it even without `min_qps`.
        shortfall = self._min_qps - qps if qps else 1.0 + self._min_qps
        if proposal.optuna_trial:
            for key, value in attributes.items():
                proposal.optuna_trial.set_user_attr(key, value)
            proposal.optuna_trial.set_constraint("rate", shortfall)
            self._study.tell(proposal.optuna_trial, qps)
        else:
            params = {name: value for name, value in proposal.settings.items() if value in self._space.choices[name]}
            self._study.add_trial(
                optuna.trial.create_trial(
                    value=qps,
                    params=params,
                    distributions={name: self._distributions[name] for name in params},
                    user_attrs=attributes,
                    constraints={"rate": shortfall},
                )
            )
        if trial:
            self.trials.append(trial)

    def drop(self, proposal: Proposal) -> None:
        """Ends a proposal that was not evaluated, so that Optuna learns nothing from it."""
        if proposal.optuna_trial:
            self._study.tell(proposal.optuna_trial, state=TrialState.FAIL)


@contextmanager
def open_study(key: str, space: Space, min_qps: float, seed: int) -> Iterator[Study]:
    """Locks and resumes the newest study of a key, `KEY-N.db`.

    If that is finished or cannot be read, it stays where it is, and a new one gets the next number.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    folder = home() / "studies"
    with _locked(folder / f"{key}.lock"):
        number = 1
        while (folder / f"{key}-{number + 1}.db").exists():
            number += 1
        file = folder / f"{key}-{number}.db"
        study = None
        if file.exists():
            study = _resume(file, space, min_qps, seed)
            file = folder / f"{key}-{number + 1}.db"
        if study is None:
            created = optuna.create_study(storage=_storage(file), study_name=_STUDY_NAME, direction="maximize")
            study = Study(created, SearchState(), space, min_qps, seed)
        yield study


@contextmanager
def _locked(file: Path) -> Iterator[None]:
    try:
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = file.open("w")
    except OSError as error:
        raise ConfigError(
            f"cannot write to {file.parent}: {error.strerror}; set TUNE_HOME to another folder"
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError("the same search is already running; wait for it, or stop it") from None
        yield


def _resume(file: Path, space: Space, min_qps: float, seed: int) -> Study | None:
    """Returns None if the study is finished, damaged, or of an unknown format."""
    try:
        stored = optuna.load_study(study_name=_STUDY_NAME, storage=_storage(file))
        attributes = stored.user_attrs
        state = _read_state(attributes, space)
        if state is None or state.is_finished:
            return None
        study = Study(stored, state, space, min_qps, seed)
        # The state is now saved as one record. Format 1's attributes are emptied, since Optuna cannot delete them:
        # a program that resumed from that stale copy would use the same risk twice.
        for name, value in attributes.items():
            if name != _STATE_ATTRIBUTE and value is not None:
                stored.set_user_attr(name, None)
        return study
    except Exception:  # SQLite, SQLAlchemy, Optuna and msgspec each have their own for a damaged file
        return None


def _read_state(attributes: Mapping[str, Any], space: Space) -> SearchState | None:
    """Returns None for an unknown format."""
    if _STATE_ATTRIBUTE in attributes:
        record = attributes[_STATE_ATTRIBUTE]
    elif attributes.get("version") == 1:
        record = _migrate_format_1(attributes)
    else:
        return None
    if record["version"] == 2:
        record = _migrate_format_2(record, space)
    if record["version"] != FORMAT_VERSION:
        return None
    for variant in record["variants"].values():
        if variant["calibration"]:  # which has a format version of its own
            variant["calibration"] = msgspec.to_builtins(calibration_from(variant["calibration"]))
    return msgspec.convert(record, SearchState)


def _migrate_format_1(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 has an attribute for each field, which is absent or null while unknown. Its trials need no change."""
    return {
        "version": 2,
        "is_finished": bool(attributes.get("closed")),
        "budget_s": attributes.get("budget"),
        "context_len": attributes.get("context"),
        "variants": {
            key: {"idle_latency": each["floor"], "calibration": each["calibration"], "steps": each["steps"]}
            for key, each in (attributes.get("builds") or {}).items()
        },
        "requests_per_simulation": attributes.get("requests in a simulation"),
        "screening": attributes.get("screening"),
        "working_settings": attributes.get("working settings"),
        "idle_latency": attributes.get("floor"),
        "layouts": attributes.get("layouts"),
        "selection": attributes.get("choice"),
        "attempt_history": {"num_attempts": attributes.get("attempts") or 0, "next_qps": attributes.get("next rate")},
    }


def _migrate_format_2(record: dict[str, Any], space: Space) -> dict[str, Any]:
    """Format 2's spaces have fewer knobs. Its search ran with the recipe's own value of those that it lacks."""
    variants = {variant_key(space.own | json.loads(key)): each for key, each in record["variants"].items()}
    migrated: dict[str, Any] = _with_every_knob(record, space)
    return migrated | {"version": 3, "variants": variants}


def _with_every_knob(value: Any, space: Space) -> Any:
    """Completes all settings in a record. Optuna cannot change a finished trial, so that is done on every reading."""
    if isinstance(value, list):
        return [_with_every_knob(each, space) for each in value]
    if not isinstance(value, dict):
        return value
    return {
        key: space.own | each if key in ("settings", "working_settings") and each else _with_every_knob(each, space)
        for key, each in value.items()
    }


def _storage(file: Path) -> optuna.storages.BaseStorage:
    from sqlalchemy import URL

    return optuna.storages.RDBStorage(URL.create("sqlite", database=os.fspath(file)).render_as_string())
