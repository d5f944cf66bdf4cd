"""Settings: the values that a search gives to some knobs of a recipe."""

from typing import Any

from tune.engine.config.schema import EngineConfig
from tune.tuner.recipe.schema import declared_knobs

Settings = dict[str, Any]  # by a knob's dotted name, such as "scheduler.max_num_seqs"

# What each engine knob declares about itself: whether it is `live`, and the values to `search` by default.
KNOB_DECLARATIONS = {name: field.json_schema_extra for name, field in declared_knobs(EngineConfig).items()}


def is_live(knob: str) -> bool:
    """Whether a running engine can take a new value of the knob without a restart."""
    return knob in KNOB_DECLARATIONS and bool(KNOB_DECLARATIONS[knob]["live"])
