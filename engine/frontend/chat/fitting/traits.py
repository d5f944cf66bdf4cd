"""What a chat template can do with messages."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class TemplateTraits:
    """The results of probing a template. The defaults are those of one that takes anything."""

    takes_system: bool = True
    takes_later_system: bool = True  # and writes it where it stands
    takes_other_roles: bool = True
    takes_repeated_role: bool = True  # two user turns in a row
    takes_assistant_first: bool = True  # before any user
    takes_empty_answer: bool = True
    lists_documents: bool = True

    lists_tools: bool = True
    lists_references: bool = True  # it shows what a $ref in a tool's schema names
    needs_full_tools: bool = False  # each with a description and parameters
    writes_calls: bool = True
    writes_results: bool = True  # and not just as if a user had said them
    keeps_system_after_results: bool = True
    takes_parallel_calls: bool = True
    takes_user_after_result: bool = True
    takes_content_beside_calls: bool = True  # or else it can only be part of the reasoning

    # How it wants a turn with calls:
    needs_short_ids: bool = False  # of nine letters and digits
    needs_text_arguments: bool = False  # the JSON, and not the object
    needs_null_content: bool = False  # and not an empty one
    needs_reasoning: bool = False  # in each of the assistant's turns, if only an empty one
    needs_result_names: bool = False  # the function's name in its result
