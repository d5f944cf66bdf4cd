"""What a proposer that runs a model needs of the workers."""

from typing import Protocol

from tune.engine.steps import Step, StepResult


class Drafter(Protocol):
    """The workers' half of a draft model or of heads. It has rows and block tables like theirs."""

    depth: int  # the most tokens that it can draft in a row
    context_len: int  # of a draft model; heads have none of their own

    def follow(self, step: Step, sources: list[int]) -> None:
        """Shows heads positions that the target has committed. A chunk has the token after each of them.

        `sources` are those positions' rows in the stash. The chunks' copies of blocks come first.
        """

    def draft(self, rounds: list[Step]) -> list[StepResult]:
        """Runs steps of which each continues the one before."""
