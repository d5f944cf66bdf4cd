"""A search's memory: an Optuna study in SQLite, from which the same command resumes."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import TrialState

from tune.engine.errors import ConfigError
from tune.engine.protocol import TimedStep
from tune.tuner.search.space import Settings, Space
from tune.tuner.storage.home import home
from tune.tuner.trial.probe import Probe

FORMAT_VERSION = 1
_NAME = "tune"
T = TypeVar("T")


class Trial(msgspec.Struct, frozen=True):
    """Some settings on a real server."""

    settings: Settings
    qps: float = 0.0  # the estimate of the highest rate within the SLOs
    probes: list[Probe] = []
    error: str | None = None
    # Where there is a simulator: its figures for the first probe's very requests, and what that corrects.
    predicted_s: dict[str, float] = {}
    bias: dict[str, float] = {}
    steps: list[TimedStep] = []


@dataclass(frozen=True)
class Proposal:
    settings: Settings
    asked: optuna.Trial | None = None  # None if it is not Optuna's


class Study:
    """Optuna maximises the rate, under the constraint that it reaches `least_qps`. Each change is on disk at once."""

    def __init__(self, storage: optuna.storages.BaseStorage, space: Space, least_qps: float, seed: int) -> None:
        self._least_qps = least_qps
        self._distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(values) for name, values in space.choices.items()
        }
        self._space = space
        self._study = optuna.create_study(storage=storage, study_name=_NAME, direction="maximize", load_if_exists=True)
        earlier = self._study.get_trials(deepcopy=False)
        self._study.sampler = optuna.samplers.TPESampler(n_startup_trials=3, seed=seed + len(earlier))
        self.is_resumed = bool(earlier or self._study.user_attrs.keys() - {"version"})
        self.trials = [
            msgspec.convert(each.user_attrs["trial"], Trial) for each in earlier if "trial" in each.user_attrs
        ]
        for each in earlier:
            if each.state == TrialState.RUNNING:
                self._study.tell(each.number, state=TrialState.FAIL)
        if self.recall("version", int) is None:
            self.note("version", FORMAT_VERSION)

    def note(self, key: str, value: object) -> None:
        self._study.set_user_attr(key, msgspec.to_builtins(value))

    def forget(self, *keys: str) -> None:
        for key in self._study.user_attrs.keys() & keys:
            self.note(key, None)

    def recall(self, key: str, kind: type[T]) -> T | None:
        value = self._study.user_attrs.get(key)
        return None if value is None else msgspec.convert(value, kind)

    def propose(self) -> Proposal:
        asked = self._study.ask(self._distributions)
        return Proposal({name: asked.params[name] for name in self._distributions}, asked)

    def tell(self, proposal: Proposal, qps: float, trial: Trial | None = None) -> None:
        """Without a trial, the rate is a prediction. A trial that failed counts as one that carries nothing."""
        attributes: dict[str, Any] = {"trial": msgspec.to_builtins(trial)} if trial else {}
        shortfall = self._least_qps - qps if qps else 1.0 + self._least_qps
        if proposal.asked:
            for key, value in attributes.items():
                proposal.asked.set_user_attr(key, value)
            proposal.asked.set_constraint("rate", shortfall)
            self._study.tell(proposal.asked, qps)
        else:
            known = {name: value for name, value in proposal.settings.items() if value in self._space.choices[name]}
            distributions = {name: self._distributions[name] for name in known}
            self._study.add_trial(
                optuna.trial.create_trial(
                    value=qps,
                    params=known,
                    distributions=distributions,
                    user_attrs=attributes,
                    constraints={"rate": shortfall},
                )
            )
        self.trials += [trial] if trial else []

    def drop(self, proposal: Proposal) -> None:
        if proposal.asked:
            self._study.tell(proposal.asked, state=TrialState.FAIL)

    def close(self) -> None:
        """After this, the same command starts afresh."""
        self.note("closed", True)


@contextmanager
def open_study(key: str, space: Space, least_qps: float, seed: int) -> Iterator[Study]:
    """Resumes the newest study of a key, unless that was closed or cannot be read. Those stay where they are."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    folder = home() / "studies"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / f"{key}.lock").open("w")
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}; set TUNE_HOME to another folder") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError("the same search is already running; wait for it, or stop it") from None
        number = 1
        while (folder / f"{key}-{number + 1}.db").exists():
            number += 1
        file = folder / f"{key}-{number}.db"
        study = _resumed(file, space, least_qps, seed) if file.exists() else None
        yield study or Study(_storage(folder / f"{key}-{number + file.exists()}.db"), space, least_qps, seed)


def _resumed(file: Path, space: Space, least_qps: float, seed: int) -> Study | None:
    try:
        storage = _storage(file)
        notes = optuna.load_study(study_name=_NAME, storage=storage).user_attrs
        if notes.get("closed") or notes.get("version") != FORMAT_VERSION:
            return None
        return Study(storage, space, least_qps, seed)
    except Exception:  # SQLite, SQLAlchemy and Optuna each have their own for a damaged file
        return None


def _storage(file: Path) -> optuna.storages.BaseStorage:
    from sqlalchemy import URL

    return optuna.storages.RDBStorage(URL.create("sqlite", database=os.fspath(file)).render_as_string())
