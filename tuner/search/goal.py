"""What makes some settings better than others."""

from dataclasses import dataclass

from msgspec import Struct

from tune.tuner.recipe.schema import Recipe
from tune.tuner.search.space import Settings, cores_of

_HEADROOM = 1.4  # of the rate at which an SLO breaks, over one that can be certified


class Candidate(Struct, frozen=True):
    settings: Settings
    qps: float  # at which an SLO breaks


@dataclass(frozen=True)
class Goal:
    """The highest rate; or, given `qps`, the fewest devices that carry it and then the most headroom.

    On a CPU, the devices are cores.
    """

    recipe: Recipe
    qps: float | None = None

    def rank(self, candidate: Candidate, margin: float = 1.0) -> tuple[bool, int, float]:
        """Higher is better. The rate is taken to be `margin` times too high."""
        qps = candidate.qps / margin
        enough = self.qps is not None and qps >= _HEADROOM * self.qps
        return enough, -cores_of(self.recipe.changed(candidate.settings)) * enough, qps

    def beats(self, challenger: Candidate, holder: Candidate, margin: float) -> bool:
        return self.rank(challenger, margin) > self.rank(holder)
