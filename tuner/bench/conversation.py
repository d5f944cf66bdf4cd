"""The requests of one conversation, each made from the answer to the one before."""

from tune.tuner.bench.client import Result
from tune.tuner.bench.target import Target
from tune.tuner.workload.prompts import Prompts, as_messages
from tune.tuner.workload.sample import Sample


class Conversation:
    """A conversation that is being sent, with the `body` of its present turn. A single request has only one."""

    def __init__(self, target: Target, prompts: Prompts, first: Sample, number: int) -> None:
        self.number = number  # among those of its run
        self.turn = 0
        self._turns = first.turns
        self._target = target
        self._prompts = prompts
        if not self.goes_on:
            self.body = target.body(first, prompts)
            return
        self._salt = prompts.salt(first)
        self._prompt = prompts.make(first)
        if isinstance(self._prompt, str) and target.api != "completions":
            self._prompt = as_messages(self._prompt)
        self.body = self._make_body()

    @property
    def sample(self) -> Sample:
        return self._turns[self.turn]

    @property
    def goes_on(self) -> bool:
        return self.turn + 1 < len(self._turns)

    def advance(self, result: Result) -> None:
        """Moves on to the next turn. It does so after a failure too, or an overloaded server would get less load."""
        previous = self.sample
        self.turn += 1
        self._prompt = self._prompts.make_later_turn(
            self.sample, previous, self._prompt, answer="".join(result.texts), answer_ids=result.token_ids
        )
        self.body = self._make_body()

    def _make_body(self) -> bytes:
        return self._target.body_with(self.sample, self._prompt, self._salt, wants_ids=self.goes_on)
