"""Finds the tool format that a recipe's server would use, for `tune plan`."""

from typing import NamedTuple

from tune.engine.config.model import ModelConfig
from tune.engine.models.loading import hub


class FoundFormat(NamedTuple):
    """A tool format, and how it was found."""

    name: str
    source: str  # a Source of the chat's profile
    example: str  # of a call
    reasoning: tuple[str, str] | None  # the marks around it, if the model is known to think


def find_tool_format(model: ModelConfig) -> FoundFormat | None:
    """Loads the tokenizer and probes its chat template. Returns None if the model has none."""
    path = hub.locate(model, weights=False)
    if not path:
        return None
    # These take a second to import, and no other part of a plan needs them.
    from tune.engine.frontend.chat.formats.writing import write_calls
    from tune.engine.frontend.chat.template import ChatRenderer
    from tune.engine.frontend.text.tokenizer import Tokenizer, import_transformers_without_torch

    import_transformers_without_torch()
    tokenizer = Tokenizer(model, path)
    if not tokenizer.has_chat_template:
        return None
    profile = ChatRenderer(tokenizer).profile(has_tools=True)
    marks = profile.format.reasoning
    return FoundFormat(
        name=profile.format.name,
        source=profile.source,
        example=write_calls(profile.format.calls[0], [("NAME", {"KEY": "VALUE"})]),
        reasoning=(marks.open.strip(), marks.close.strip()) if profile.thinks else None,
    )
