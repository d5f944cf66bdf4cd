"""The tool formats that have names.

Most models need no entry, since their format is derived from their template. An entry serves a recipe that names it, a
template that writes no calls, and the spellings that a model uses although its template never writes them.
"""

from dataclasses import replace

from tune.engine.frontend.chat.formats.syntax import (
    CallSyntax,
    LiteralArguments,
    Marks,
    TaggedArguments,
    TaggedValue,
    ToolFormat,
)
from tune.engine.grammar.schemas.inspection import ALL_TYPES

_JSON_HEAD = '{"name": "$NAME", "arguments": '
_STRING = frozenset(["string"])

_HERMES = CallSyntax(head=f"<tool_call>\n{_JSON_HEAD}", tail="}\n</tool_call>", separator="\n")
_LLAMA = CallSyntax(head='{"name": "$NAME", "parameters": ', tail="}", separator="; ")
_LLAMA_TYPED = replace(_LLAMA, head='{"type": "function", "name": "$NAME", "parameters": ')
_BARE_HERMES = replace(_LLAMA, head=_JSON_HEAD)
_JSON_LIST = CallSyntax(opening="[", head=_JSON_HEAD, tail="}", separator=", ", closing="]")
_MISTRAL_LIST = replace(_JSON_LIST, opening="[TOOL_CALLS][")
_PYTHON_LIST = CallSyntax(
    opening="[",
    head="$NAME(",
    arguments=LiteralArguments(key="$KEY=", separator=", ", quote='"'),
    tail=")",
    separator=", ",
    closing="]",
)
_DEEPSEEK = CallSyntax(
    opening="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>$NAME<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    closing="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_FENCED = replace(
    _DEEPSEEK,
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$NAME\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    separator="\n",
)
_NEXT_HARMONY_MESSAGE = "<|end|><|start|>assistant"
_HARMONY_HEADS = (
    "<|channel|>commentary to=functions.$NAME <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.$NAME json<|message|>",
    "<|channel|>commentary to=functions.$NAME<|message|>",
    " to=functions.$NAME<|channel|>commentary <|constrain|>json<|message|>",
    " to=functions.$NAME<|channel|>commentary json<|message|>",
)


def _glm(line_break: str) -> CallSyntax:
    value = TaggedValue(f"{line_break}<arg_key>$KEY</arg_key>{line_break}<arg_value>", "</arg_value>")
    return CallSyntax(
        head="<tool_call>$NAME",
        arguments=TaggedArguments((value,)),
        tail=f"{line_break}</tool_call>",
        separator=line_break,
    )


def _dsml(section: str) -> CallSyntax:
    values = tuple(
        TaggedValue(f'\n<｜DSML｜parameter name="$KEY" string="{flag}">', "</｜DSML｜parameter>", types)
        for flag, types in (("true", _STRING), ("false", ALL_TYPES - _STRING))
    )
    return CallSyntax(
        opening=f"<｜DSML｜{section}>",
        head='\n<｜DSML｜invoke name="$NAME">',
        arguments=TaggedArguments(values),
        tail="\n</｜DSML｜invoke>",
        closing=f"\n</｜DSML｜{section}>",
    )


_FORMATS = (
    ToolFormat(name="hermes", calls=(_HERMES,), lookalikes=(_BARE_HERMES, _LLAMA)),
    ToolFormat(
        name="llama3",
        calls=(_LLAMA, replace(_LLAMA, opening="<|python_tag|>")),
        lookalikes=(_LLAMA_TYPED, replace(_LLAMA_TYPED, opening="<|python_tag|>"), _BARE_HERMES, _HERMES),
    ),
    ToolFormat(
        name="mistral",
        calls=(
            CallSyntax(head="[TOOL_CALLS]$NAME[ARGS]"),
            CallSyntax(head="[TOOL_CALLS]$NAME[CALL_ID]$ID[ARGS]"),
            _MISTRAL_LIST,
            replace(_MISTRAL_LIST, tail=', "id": "$ID"}'),
        ),
        reasoning=Marks("[THINK]", "[/THINK]"),
    ),
    ToolFormat(
        name="qwen3-coder",
        calls=(
            CallSyntax(
                head="<tool_call>\n<function=$NAME>",
                arguments=TaggedArguments((TaggedValue("\n<parameter=$KEY>\n", "\n</parameter>"),)),
                tail="\n</function>\n</tool_call>",
                separator="\n",
            ),
        ),
    ),
    ToolFormat(name="glm", calls=(_glm("\n"), _glm(""))),
    ToolFormat(
        name="gemma4",
        calls=(
            CallSyntax(
                head="<|tool_call>call:$NAME{",
                arguments=LiteralArguments(key="$KEY:", separator=",", quote='<|"|>', sorts_keys=True),
                tail="}<tool_call|>",
            ),
        ),
        reasoning=Marks("<|channel>thought\n", "\n<channel|>"),
    ),
    ToolFormat(name="deepseek-v3", calls=(_DEEPSEEK_FENCED,)),
    ToolFormat(name="deepseek-v3.1", calls=(_DEEPSEEK,)),
    ToolFormat(name="deepseek-v3.2", calls=(_dsml("function_calls"), _dsml("tool_calls"))),
    ToolFormat(
        name="kimi-k2",
        calls=(
            CallSyntax(
                opening="<|tool_calls_section_begin|>",
                head="<|tool_call_begin|>functions.$NAME:$INDEX<|tool_call_argument_begin|>",
                tail="<|tool_call_end|>",
                closing="<|tool_calls_section_end|>",
            ),
        ),
    ),
    ToolFormat(name="pythonic", calls=(_PYTHON_LIST,)),
    ToolFormat(
        name="lfm2", calls=(replace(_PYTHON_LIST, opening="<|tool_call_start|>[", closing="]<|tool_call_end|>"),)
    ),
    ToolFormat(
        name="harmony",
        calls=tuple(CallSyntax(head=head, separator=_NEXT_HARMONY_MESSAGE) for head in _HARMONY_HEADS),
        lookalikes=tuple(CallSyntax(head=head.replace("commentary", "analysis")) for head in _HARMONY_HEADS),
        reasoning=Marks("<|channel|>analysis<|message|>", _NEXT_HARMONY_MESSAGE),
        content=Marks("<|channel|>final<|message|>"),
        silent=(
            _NEXT_HARMONY_MESSAGE,
            "<|channel|>commentary<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|channel|>final <|constrain|>JSON<|message|>",
        ),
    ),
    ToolFormat(name="granite", calls=(replace(_JSON_LIST, opening="<|tool_call|>["),)),
)
KNOWN_FORMATS = {each.name: each for each in _FORMATS}
# For a model that was trained on none. tune teaches it in the system message.
TAUGHT_FORMAT = KNOWN_FORMATS["hermes"]
