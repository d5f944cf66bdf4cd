"""Renders a turn of the assistant, and cuts out what the model itself would write of it."""

import re
from collections.abc import Collection
from typing import Any

from tune.engine.frontend.chat.fitting.rewrites import TemplateInput, in_template_style
from tune.engine.frontend.chat.fitting.traits import TemplateTraits
from tune.engine.frontend.chat.probing.pieces import after_common_start
from tune.engine.frontend.chat.probing.probe import QUESTION, TOOLS, USER, Render, try_render
from tune.engine.protocol import Json

_THINKING = {"enable_thinking": True, "thinking": True}


class TurnRenderer:
    """Renders answers to the probe's question, with thinking switched on. `end_marks` spell the model's EOS tokens."""

    def __init__(self, render: Render, traits: TemplateTraits, end_marks: Collection[str]) -> None:
        self.traits = traits
        self._render = render
        self._end = re.compile("|".join(map(re.escape, end_marks)) or "(?!)")
        # Some templates add a turn of instructions after the last message.
        after_its_end = "".join(self._end.split(self.after_question(), maxsplit=1)[1:])
        self._instructions = after_its_end if self._end.search(after_its_end) else ""
        # The end of a prompt that asks for an answer.
        self.prompt = self.after_question(new_turn=True).replace(self._instructions, "")

    def after_question(self, *messages: Json, new_turn: bool = False, **variables: Any) -> str:
        """Returns what the template writes after the question's text, or "" if it refuses."""
        styled = [in_template_style(message, self.traits) for message in (USER, *messages)]
        chat = TemplateInput(styled, TOOLS if self.traits.lists_tools else None)
        return try_render(self._render, chat, new_turn, **_THINKING | variables).partition(QUESTION)[2]

    def written(self, *messages: Json) -> str:
        """Returns what the model writes of these turns, up to its EOS."""
        text = self.after_question(*messages).removesuffix(self._instructions)
        return self._end.split(after_common_start(text, self.prompt), maxsplit=1)[0]
