"""One request of a workload, before its prompt is made."""

from typing import Any

from msgspec import Struct


class Sample(Struct, gc=False):
    """One request of a workload: its lengths and, if it comes from a file, its text, time and fields.

    A conversation is its first request, with the others in `later_turns`. A request to embed, rerank or classify has
    its `texts` in place of a content, and no output.
    """

    input_len: int  # with the conversation so far; 0 while a text has not been counted
    output_len: int  # 0 while `answer` has not been counted
    content: str | list[dict[str, Any]] | None = None  # a prompt or messages; None stands for random tokens
    answer: str | None = None  # whose length is the output's
    time_s: float | None = None
    # The prompt starts with one block of tokens for each id. Equal ids mean equal tokens.
    prefix_ids: tuple[int | str, ...] = ()
    block_len: float = 0
    repeat: int = 0  # how often the dataset has run out before this one
    fields: dict[str, Any] | None = None  # what else the request asks for, such as tools
    texts: tuple["Sample", ...] = ()
    query: "Sample | None" = None  # by which they are reranked
    conversation_id: str | None = None  # as a log has it
    later_turns: tuple["Sample", ...] = ()
    # Of a later turn:
    think_s: float = 0.0  # from the end of the previous answer until it is sent
    has_own_history: bool = False  # its content is the whole prompt, and not what follows the previous answer

    @property
    def turns(self) -> tuple["Sample", ...]:
        return (self, *self.later_turns)

    def tokens_added_to(self, previous: "Sample") -> int:
        """Returns how many tokens of this turn's prompt follow the previous turn and its answer."""
        return max(1, self.input_len - previous.input_len - previous.output_len)
