"""What makes some settings better than others."""

from dataclasses import dataclass

from msgspec import Struct

from tune.tuner.recipe.schema import Recipe
from tune.tuner.search.space import cores_of
from tune.tuner.trial.settings import Settings

_HEADROOM = 1.4  # a rate can be certified if the SLOs break only at this multiple of it


class Candidate(Struct, frozen=True):
    """Settings, with an estimate of their capacity: the rate at which an SLO breaks."""

    settings: Settings
    qps: float


@dataclass(frozen=True)
class Goal:
    """The objective of a search: the highest capacity.

    Given `qps`, it is the fewest cores or GPUs that carry that rate, and then the highest capacity.
    """

    recipe: Recipe
    qps: float | None = None

    def rank(self, candidate: Candidate, margin: float = 1.0) -> tuple[bool, int, float]:
        """Returns a sort key, of which higher is better. The capacity is first divided by `margin`."""
        capacity = candidate.qps / margin
        carries_the_rate = self.qps is not None and capacity >= _HEADROOM * self.qps
        cores = cores_of(self.recipe.changed(candidate.settings))
        return carries_the_rate, -cores if carries_the_rate else 0, capacity

    def beats(self, challenger: Candidate, incumbent: Candidate, margin: float) -> bool:
        """Whether the challenger is better, even if its capacity is overestimated by the factor `margin`."""
        return self.rank(challenger, margin) > self.rank(incumbent)
