"""Finds a template's traits: what it refuses, what it drops, and in which types it wants a call."""

import itertools
from dataclasses import replace
from typing import Any

from tune.engine.frontend.chat.fitting.rewrites import TemplateInput, in_template_style
from tune.engine.frontend.chat.fitting.traits import TemplateTraits
from tune.engine.frontend.chat.probing.probe import (
    ANSWER,
    DESCRIPTION,
    IDS,
    KEYS,
    NAMES,
    QUESTION,
    RESULT,
    THOUGHT,
    TOOLS,
    USER,
    VALUES,
    Render,
    call,
    calling,
    result,
    try_render,
    turn,
)
from tune.engine.protocol import Json

_WORD = "zqword"


def traits_of(render: Render) -> TemplateTraits:
    return _Prober(render).traits()


class _Prober:
    """Finds one trait after another. Each probe is written in the style that the earlier ones have found."""

    def __init__(self, render: Render) -> None:
        self._render = render
        self._traits = TemplateTraits()
        # A model's second template, for chats with tools, may fail without any.
        self._least_tools = None if try_render(render, TemplateInput([USER]), new_turn=True) else TOOLS

    def traits(self) -> TemplateTraits:
        self._probe_turns()
        self._probe_listing()
        self._probe_style_of_calls()
        if self._traits.writes_calls:
            self._probe_calls()
        self._probe_results()
        return self._traits

    def _prompt(self, *messages: Json, tools: list[Json] | None = None, **style: Any) -> str:
        traits = replace(self._traits, **style)
        styled = [in_template_style(message, traits) for message in messages]
        chat = TemplateInput(styled, tools or self._least_tools)
        return try_render(self._render, chat, new_turn=messages[-1]["role"] != "assistant")

    def _with_tools(self, *messages: Json, **style: Any) -> str:
        return self._prompt(*messages, tools=TOOLS if self._traits.lists_tools else None, **style)

    def _found(self, **traits: bool) -> None:
        self._traits = replace(self._traits, **traits)

    def _probe_turns(self) -> None:
        answer = turn("assistant", ANSWER)
        if not self._prompt(USER, answer, USER) and self._prompt(USER, answer, USER, needs_reasoning=True):
            self._found(needs_reasoning=True)
        later_system = self._prompt(turn("system", THOUGHT), USER, answer, turn("system", _WORD), USER)
        documents = TemplateInput([USER], self._least_tools, documents=[{"title": _WORD, "text": _WORD}])
        self._found(
            takes_system=_WORD in self._prompt(turn("system", _WORD), USER),
            takes_later_system=THOUGHT in later_system and _is_in_order(later_system, ANSWER, _WORD),
            takes_other_roles=_WORD in self._prompt(turn("zqrole", _WORD)) + self._prompt(USER, turn("zqrole", _WORD)),
            takes_repeated_role=_is_in_order(self._prompt(USER, turn("user", _WORD)), QUESTION, _WORD),
            takes_assistant_first=ANSWER in self._prompt(answer, USER),
            takes_empty_answer=bool(self._prompt(USER, turn("assistant"), USER)),
            lists_documents=_WORD in try_render(self._render, documents, new_turn=True),
        )

    def _probe_listing(self) -> None:
        bare = [{"type": "function", "function": {"name": NAMES[0]}}]
        word = {"type": "string", "description": _WORD}
        referring = {"type": "object", "properties": {KEYS[0]: {"$ref": "#/$defs/a"}}, "$defs": {"a": word}}
        function = {"name": NAMES[0], "description": DESCRIPTION, "parameters": referring}
        self._found(
            lists_tools=DESCRIPTION in self._prompt(USER, tools=TOOLS),
            lists_references=_WORD in self._prompt(USER, tools=[{"type": "function", "function": function}]),
            needs_full_tools=not self._prompt(USER, tools=bare),
        )

    def _probe_style_of_calls(self) -> None:
        """Takes the first style in which a call's arguments come out as they should."""
        for needs_result_names, needs_text_arguments in itertools.product((False, True), repeat=2):
            answered = result() | {"name": NAMES[0]} if needs_result_names else result()
            usable = {}
            for needs_null_content in (False, True):
                style = {"needs_text_arguments": needs_text_arguments, "needs_null_content": needs_null_content}
                prompt = self._with_tools(USER, calling(), answered, **style)
                is_printed = f"'{KEYS[0]}': '" in prompt  # as Python prints an object
                if VALUES[0] in prompt and not is_printed:
                    usable[needs_null_content] = prompt
            if usable:
                # Some templates write an empty turn for an empty content.
                needs_null_content = min(usable, key=lambda is_null: len(usable[is_null].split("<")))
                self._found(
                    needs_result_names=needs_result_names,
                    needs_text_arguments=needs_text_arguments,
                    needs_null_content=needs_null_content,
                )
                return
        self._found(writes_calls=False)

    def _probe_calls(self) -> None:
        first, second = (result(index) | {"name": NAMES[index]} for index in (0, 1))
        long_id = f"call_{IDS[0] * 2}"
        with_long_id = self._with_tools(USER, calling(call() | {"id": long_id}), first | {"tool_call_id": long_id})
        both = self._with_tools(USER, calling(call(0), call(1)), first, second)
        with_content = self._with_tools(USER, calling(content=ANSWER, reasoning_content=THOUGHT), first)
        self._found(
            needs_short_ids=not with_long_id,
            takes_parallel_calls=_is_in_order(both, *VALUES),
            takes_content_beside_calls=bool(with_content) and not _is_in_order(with_content, RESULT, ANSWER),
        )

    def _probe_results(self) -> None:
        """A template that knows nothing of tools may write any role, but its model has never seen this one."""
        traits = self._traits
        before = (USER, calling() if traits.writes_calls else turn("assistant", ANSWER), result() | {"name": NAMES[0]})
        prompt = self._with_tools(*before)
        is_like_a_user = prompt == self._with_tools(*before[:2], turn("user", RESULT))
        self._found(
            writes_results=(traits.lists_tools or traits.writes_calls) and RESULT in prompt and not is_like_a_user,
            keeps_system_after_results=_WORD in self._with_tools(turn("system", _WORD), *before),
            takes_user_after_result=_WORD in self._with_tools(*before, turn("user", _WORD)),
        )


def _is_in_order(prompt: str, first: str, second: str) -> bool:
    return first in prompt and second in prompt[prompt.index(first) :]
