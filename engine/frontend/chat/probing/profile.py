"""Puts together all that is known about a chat template: its traits, and its model's tool format."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from tune.engine.frontend.chat.fitting.rewrites import TemplateInput
from tune.engine.frontend.chat.fitting.traits import TemplateTraits
from tune.engine.frontend.chat.formats.known import KNOWN_FORMATS, TAUGHT_FORMAT
from tune.engine.frontend.chat.formats.reply import ReplyFormat
from tune.engine.frontend.chat.formats.syntax import CallSyntax, Marks, ToolFormat, is_tag, pieces_of
from tune.engine.frontend.chat.parsing.reply_parser import calls_in, parse_reply
from tune.engine.frontend.chat.probing.abilities import traits_of
from tune.engine.frontend.chat.probing.declared import declared_format, declared_reasoning
from tune.engine.frontend.chat.probing.derived_calls import CallDeriver
from tune.engine.frontend.chat.probing.derived_reasoning import derive_marks
from tune.engine.frontend.chat.probing.probe import KEYS, NAMES, TOOLS, USER, VALUES, Render, call, try_render
from tune.engine.frontend.chat.probing.turns import TurnRenderer

# Where a tool format came from.
Source = Literal["recipe", "template", "response_template", "markers", "taught"]


@dataclass(frozen=True, kw_only=True)
class TemplateFacts:
    """What a checkpoint and its recipe say beside the template."""

    named_format: str = "auto"
    response_template: Any = None
    added_tokens: Mapping[str, int]
    end_marks: Collection[str]  # the spellings of its EOS tokens


@dataclass(frozen=True, kw_only=True)
class ChatProfile:
    """How to write a chat for a template, and how to read its model's reply."""

    traits: TemplateTraits
    format: ToolFormat
    source: Source
    thinks: bool
    markers: Mapping[str, int]  # the added tokens in the format's texts


def profile_of(render: Render, facts: TemplateFacts) -> ChatProfile:
    traits = traits_of(render)
    turns = TurnRenderer(render, traits, facts.end_marks)
    whole_prompt = try_render(render, TemplateInput([USER], TOOLS if traits.lists_tools else None), new_turn=True)
    marks = derive_marks(turns, whole_prompt)
    derived = _derived_format(CallDeriver(turns, marks), traits) if traits.writes_calls else None
    found, source = _choose(derived, facts, whole_prompt if traits.lists_tools else "")
    if not derived:  # whatever the template writes for a call, it is not what will be parsed
        traits = replace(traits, writes_calls=False, takes_parallel_calls=True, needs_null_content=False)
    if source == "taught":
        traits = replace(traits, lists_tools=False)
    reasoning = marks.reasoning or declared_reasoning(facts.response_template)
    content = marks.content if marks.content != Marks() else found.content
    found = replace(found, reasoning=reasoning or found.reasoning, content=content)
    texts = "\0".join(found.texts())
    return ChatProfile(
        traits=traits,
        format=found,
        source=source,
        thinks=reasoning is not None or found.reasoning.open.strip() in whole_prompt,
        markers={text: token for text, token in facts.added_tokens.items() if text.strip() and text in texts},
    )


def _choose(derived: ToolFormat | None, facts: TemplateFacts, listing: str) -> tuple[ToolFormat, Source]:
    if facts.named_format != "auto":
        named = KNOWN_FORMATS[facts.named_format]
        return (derived if derived and derived.name == named.name else named), "recipe"
    if derived:
        return derived, "template"
    if declared := declared_format(facts.response_template):
        return declared, "response_template"
    # A template that lists tools and writes no calls: its listing may show a marker, or its tokenizer have one.
    for places in (listing, facts.added_tokens) if listing else ():
        for known in KNOWN_FORMATS.values():
            marker = next(iter(pieces_of(known.calls[0].lead)), "")
            if is_tag(marker) and marker in places:
                return known, "markers"
    return TAUGHT_FORMAT, "taught"


def _derived_format(deriver: CallDeriver, traits: TemplateTraits) -> ToolFormat | None:
    """Returns the format of the calls that a template writes. A known one lends its name and its other spellings."""
    calls = [call(0, dict(zip(KEYS, VALUES, strict=True))), call(1)][: 2 if traits.takes_parallel_calls else 1]
    sample = deriver.written(*calls)

    def reads_sample(*syntaxes: CallSyntax) -> bool:
        reply = ReplyFormat(format=ToolFormat(name="", calls=syntaxes), functions={name: {} for name in NAMES})
        pieces = parse_reply(reply, sample)
        try:
            found = [(name, json.loads(arguments)) for name, arguments in calls_in(pieces)]
        except ValueError:
            return False
        expected = [(each["function"]["name"], each["function"]["arguments"]) for each in calls]
        return found == expected and len(pieces) == 2 * len(calls)

    known = next((each for each in KNOWN_FORMATS.values() if reads_sample(*each.calls)), None)
    own = deriver.syntax()
    if not own or not reads_sample(own):
        return known
    found = known or ToolFormat(name="derived", calls=())
    found = replace(found, calls=tuple(dict.fromkeys((own, *found.calls))))
    joint = deriver.joint(own)
    if any(map(is_tag, pieces_of(joint))):
        return replace(found, silent=(*found.silent, joint))
    return replace(found, lookalikes=(*found.lookalikes, replace(own, opening=joint + own.opening))) if joint else found
