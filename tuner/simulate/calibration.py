"""What an engine's steps and requests cost on this machine, and where that is stored."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import msgspec

from tune.engine.errors import ConfigError
from tune.engine.protocol import EngineInfo, TimedStep
from tune.tuner.recipe import fingerprints
from tune.tuner.recipe.schema import Recipe
from tune.tuner.simulate.cost_model import CostModel
from tune.tuner.storage import home as state

FORMAT_VERSION = 1
_THOROUGH_S = 20


class Calibration(msgspec.Struct, frozen=True):
    info: EngineInfo
    available_bytes: int  # beside the weights
    request_s: float  # what the server adds to a request, outside the steps
    cost: CostModel
    date: str = ""
    version: int = FORMAT_VERSION

    def refitted(self, runs: Sequence[Sequence[TimedStep]]) -> Self:
        """Each run has its own sizes of steps, which must not get the blame for a slow minute of the machine."""
        slowness = [each for run in runs for each in [self.cost.slowness(run)] * len(run)]
        return msgspec.structs.replace(self, cost=CostModel.fit([step for run in runs for step in run], slowness))


def store(recipe: Recipe, calibration: Calibration, always: bool = False) -> None:
    """A hurried calibration does not replace one that rests on twice as much."""
    file = _file(recipe)
    with contextlib.suppress(ConfigError):
        if (
            not always
            and (earlier := stored(recipe))
            and earlier.cost.timed_s > 2 * calibration.cost.timed_s < _THOROUGH_S
        ):
            return
    state.write(file, msgspec.json.encode(calibration))


def stored(recipe: Recipe) -> Calibration | None:
    file = _file(recipe)
    try:
        calibration = msgspec.json.decode(file.read_bytes(), type=Calibration)
    except FileNotFoundError:
        return None
    except (OSError, msgspec.DecodeError) as error:
        raise ConfigError(f"cannot read the calibration {file} ({error}); --calibrate replaces it") from error
    if calibration.version > FORMAT_VERSION:
        raise ConfigError(f"{file} has format version {calibration.version}; upgrade tune, or add --calibrate")
    return calibration


def _file(recipe: Recipe) -> Path:
    """One file serves every workload, and all scheduler and cache settings."""
    speed = recipe.engine.model_dump(mode="json", include={"model", "device"}, exclude_defaults=True)
    key = [speed, fingerprints.model(recipe), fingerprints.server(recipe), fingerprints.hardware()]
    return state.home() / "calibrations" / f"{fingerprints.digest(key)}.json"
