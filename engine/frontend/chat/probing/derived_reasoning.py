"""Derives from a template how its model marks reasoning and content."""

from typing import NamedTuple

from tune.engine.frontend.chat.formats.known import KNOWN_FORMATS
from tune.engine.frontend.chat.formats.syntax import THINK_TAGS, Marks, is_tag, pieces_of
from tune.engine.frontend.chat.probing.pieces import after_common_start, common_start
from tune.engine.frontend.chat.probing.probe import ANSWER, NAMES, THOUGHT, USER, calling, result, turn
from tune.engine.frontend.chat.probing.turns import TurnRenderer

_USUAL_MARKS = (THINK_TAGS, KNOWN_FORMATS["mistral"].reasoning)


class MessageMarks(NamedTuple):
    """The marks around a reply's reasoning, if its template shows any, and around its content."""

    reasoning: Marks | None
    content: Marks

    def after_reasoning(self, written: str) -> str:
        """Drops the empty reasoning with which some templates begin a turn."""
        close = (self.reasoning or THINK_TAGS).close.strip()
        before, found, after = written.partition(close)
        is_reasoning = found and ANSWER not in before and NAMES[0] not in before  # the mark may end any message
        return after.lstrip("\n") if is_reasoning else written


def derive_marks(turns: TurnRenderer, whole_prompt: str) -> MessageMarks:
    """`whole_prompt` is one with the template's own system message."""
    reasoning = _written_marks(turns) or _mentioned_marks(turns, whole_prompt)
    before, answer, after = turns.written(turn("assistant", ANSWER)).partition(ANSWER)
    marks = MessageMarks(reasoning, Marks())
    before = marks.after_reasoning(before)
    if not answer:
        return marks
    return MessageMarks(reasoning, Marks(before if before.strip() else "", after if after.strip() else ""))


def _written_marks(turns: TurnRenderer) -> Marks | None:
    """Renders a thought before an answer, and before a call, since some templates keep it only there."""
    answered = result() | {"name": NAMES[0]}
    with_answer = turns.after_question(turn("assistant", ANSWER, reasoning_content=THOUGHT))
    with_call = turns.after_question(calling(reasoning_content=THOUGHT), answered) if turns.traits.writes_calls else ""
    # For each: what stands between the thought and the word after it, and what begins the turn without a thought.
    samples = [
        (text.partition(THOUGHT)[2].partition(word)[0], turns.written(plain).partition(word)[0])
        for text, word, plain in ((with_answer, ANSWER, turn("assistant", ANSWER)), (with_call, NAMES[0], calling()))
        if word in text.partition(THOUGHT)[2]
    ]
    if not samples:
        return None
    close = _closing_mark(samples) if THOUGHT in with_answer else _up_to_first_tag(_closing_mark(samples))
    opening = _opening_mark((with_answer if THOUGHT in with_answer else with_call).partition(THOUGHT)[0], close, turns)
    return Marks(opening, close) if opening.strip() and close.strip() else None


def _closing_mark(samples: list[tuple[str, str]]) -> str:
    between, plain_start = samples[0]
    if plain_start.strip() and between.endswith(plain_start) and between.removesuffix(plain_start).strip():
        return between.removesuffix(plain_start).rstrip()
    if len(samples) > 1:
        return common_start(between, samples[1][0]).rstrip() or between.rstrip()
    return between.rstrip()


def _up_to_first_tag(mark: str) -> str:
    """Cuts off the start of a call."""
    tag = next(filter(is_tag, pieces_of(mark)), None)
    return mark.partition(tag)[0] + tag if tag else mark


def _opening_mark(before: str, close: str, turns: TurnRenderer) -> str:
    """If the prompt has opened the reasoning, the mark is its last tags, as many as tell it from the closing one."""
    if (written := after_common_start(before, turns.prompt)).strip():
        return written.lstrip("\n")
    pieces = pieces_of(before)
    endings = ("".join(pieces[index:]) for index in reversed(range(len(pieces))) if is_tag(pieces[index]))
    return next((ending for ending in endings if not close.endswith(ending.rstrip())), "")


def _mentioned_marks(turns: TurnRenderer, whole_prompt: str) -> Marks | None:
    """A template that writes no reasoning may still open it, teach its marks, or cut it out of earlier turns."""
    prompts = whole_prompt + turns.prompt + turns.after_question(new_turn=True, enable_thinking=False, thinking=False)
    for marks in _USUAL_MARKS:
        earlier = turns.after_question(turn("assistant", f"{marks.open}{THOUGHT}{marks.close}{ANSWER}"), USER)
        if marks.open in prompts or marks.close in prompts or (ANSWER in earlier and THOUGHT not in earlier):
            return marks
    return None
