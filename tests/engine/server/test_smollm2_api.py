"""Structured outputs and tools on a real model, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoTokenizer

from support.models import SMOLLM2
from support.tools import CLOCK, WEATHER

pytestmark = pytest.mark.slow

ASK = [{"role": "user", "content": "What will the weather be in Oslo over the next 3 days?"}]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def items(schema, most=3, least=0):
    return {"type": "array", "items": schema, "minItems": least, "maxItems": most}


WORD, FLAG, NULL = {"type": "string", "maxLength": 12}, {"type": "boolean"}, {"type": "null"}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 18, "exclusiveMaximum": 120}),
    record(a=record(b=record(c=record(d=FLAG)))),
    record(größe=DIGIT, 名前=WORD, ключ={"enum": ["да", "нет"]}),
    record(**{"🦊": FLAG, 'a "quoted"\\key': NULL, "": DIGIT}),
    record(colour={"enum": ["red", "green", "bleu ciel", "é"]}),
    record(mixed={"enum": [1, "1", None, [1], {"a": 1.5}]}),
    record(fixed={"const": {"x": [1, 2, "three"]}}),
    record(zip={"type": "string", "pattern": r"^\d{5}(-\d{4})?$"}),
    record(plate={"type": "string", "pattern": "^[A-ZÄÖÜ]{1,3}-[A-Z]{2} [1-9][0-9]{0,3}$"}),
    record(loose={"type": "string", "pattern": "ab", "maxLength": 6}),
    record(day={"type": "string", "format": "date"}),
    record(host={"type": "string", "format": "ipv4"}, id={"type": "string", "format": "uuid"}),
    record(maybe={"type": ["string", "null"], "maxLength": 5}),
    record(value={"anyOf": [DIGIT, WORD, items(FLAG)]}),
    record(pet={"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, good=FLAG)]}),
    record(both={"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]}),
    record(step={"type": "integer", "multipleOf": 7, "minimum": -50, "maximum": 50}),
    record(share={"type": "number", "minimum": 0, "maximum": 1}),
    record(cold={"type": "number", "exclusiveMinimum": -273.15, "exclusiveMaximum": 0}),
    record(code={"type": "string", "minLength": 4, "maxLength": 4}),
    record(tags=items(WORD, least=2)),
    record(grid=items(items(DIGIT, 2, 2), 2, 2)),
    record(pair={"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2}),
    record(people=items(record(name=WORD, admin=FLAG), 2, 1)),
    record(home={"$ref": "#/$defs/place"}, work={"$ref": "#/$defs/place"}) | {"$defs": {"place": record(city=WORD)}},
    record(old={"$ref": "#/definitions/digit"}) | {"definitions": {"digit": DIGIT}},
    record(value=DIGIT, next={"anyOf": [NULL, {"$ref": "#"}]}),
    {"$ref": "#/$defs/tree", "$defs": {"tree": record(label=DIGIT, children=items({"$ref": "#/$defs/tree"}, 1))}},
    record(a=FLAG, b=WORD, c=DIGIT) | {"required": ["b"]},
    {"type": "object", "additionalProperties": DIGIT, "minProperties": 1, "maxProperties": 2},
    {"type": "object", "patternProperties": {"^x_[a-z]$": FLAG}, "additionalProperties": False},
    items({"enum": ["north", "south"]}, least=1),
    WORD,
    {"type": "object"},
]


def test_every_finished_output_fits_its_schema(smollm2):
    def finished_outputs(schema):
        answer = smollm2.chat.completions.create(
            model="smol",
            messages=[{"role": "user", "content": "Give a very short example in JSON."}],
            response_format={"type": "json_schema", "json_schema": {"name": "example", "schema": schema}},
            temperature=1,
            seed=0,
            n=4,
            max_tokens=120,
        )
        return [json.loads(choice.message.content) for choice in answer.choices if choice.finish_reason == "stop"]

    with ThreadPoolExecutor(16) as threads:
        outputs = list(threads.map(finished_outputs, SCHEMAS))
    for schema, values in zip(SCHEMAS, outputs, strict=True):
        for value in values:
            jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
    assert sum(map(bool, outputs)) >= 30


class Day(pydantic.BaseModel):
    sky: Literal["clear", "cloudy"]
    celsius: int = pydantic.Field(ge=-40, le=50)


class Forecast(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    days: list[Day] = pydantic.Field(min_length=1, max_length=2)


def test_parse_returns_a_pydantic_model_as_an_answer_or_as_arguments(smollm2):
    request = {"model": "smol", "messages": ASK, "temperature": 0}
    answer = smollm2.chat.completions.parse(**request, response_format=Forecast)
    assert isinstance(answer.choices[0].message.parsed, Forecast)
    tools = [openai.pydantic_function_tool(Forecast)]
    (call,) = (
        smollm2.chat.completions.parse(**request, tools=tools, tool_choice="required").choices[0].message.tool_calls
    )
    assert isinstance(call.function.parsed_arguments, Forecast)


@pytest.mark.parametrize(
    ("tool_choice", "names"),
    [("required", {"get_weather", "get_time"})]
    + [({"type": "function", "function": {"name": name}}, {name}) for name in ("get_weather", "get_time")],
)
def test_a_forced_call_is_the_same_streamed_or_not(smollm2, tool_choice, names):
    request = {"model": "smol", "messages": ASK, "tools": [WEATHER, CLOCK], "tool_choice": tool_choice, "seed": 1}
    (choice,) = ChatCompletion.model_validate(smollm2.chat.completions.create(**request).to_dict()).choices
    with smollm2.chat.completions.stream(**request) as stream:
        for event in stream:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict())
        (streamed,) = stream.get_final_completion().choices
    (call,), (streamed_call,) = choice.message.tool_calls, streamed.message.tool_calls
    assert (choice.finish_reason, streamed.finish_reason, choice.message.content) == ("tool_calls", "tool_calls", None)
    assert call.function.name == streamed_call.function.name in names
    assert call.function.arguments == streamed_call.function.arguments
    if call.function.name == "get_time":
        assert call.function.arguments == "{}"
    else:  # these end in a number
        jsonschema.validate(json.loads(call.function.arguments), WEATHER["function"]["parameters"])


def test_a_tool_round_trip(smollm2):
    request = {"model": "smol", "tools": [WEATHER], "temperature": 0, "max_tokens": 60}
    message = smollm2.chat.completions.create(**request, messages=ASK, tool_choice="required").choices[0].message

    def answer_to(result):
        messages = [*ASK, message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": result}]
        return smollm2.chat.completions.create(**request, messages=messages, tool_choice="none").choices[0].message

    snow, sun = answer_to("Oslo will have heavy snow."), answer_to("Oslo will be sunny.")
    assert snow.tool_calls is None and "snow" in snow.content and "snow" not in sun.content


def test_auto_parses_a_call_and_reasoning_that_the_model_wrote(smollm2):
    """The model is too small to think or to call by itself, so a grammar makes it say the words."""
    words = '<think>Ask.</think>\n\nOne moment.\n<tool_call>\n{"name": "get_time", "arguments": {}}\n</tool_call>'
    request = {"model": "smol", "messages": ASK, "tools": [CLOCK], "extra_body": {"guided_choice": [words]}}
    think = AutoTokenizer.from_pretrained(SMOLLM2).convert_tokens_to_ids("think")
    request |= {"logit_bias": {think: 100}, "temperature": 0}  # or it could begin with a call, which is also allowed
    (choice,) = smollm2.chat.completions.create(**request).choices
    message = choice.message
    assert (message.reasoning, message.content, choice.finish_reason) == ("Ask.", "One moment.", "tool_calls")
    assert (message.tool_calls[0].function.name, message.tool_calls[0].function.arguments) == ("get_time", "{}")
    deltas = [chunk.choices[0].delta.to_dict() for chunk in smollm2.chat.completions.create(**request, stream=True)]
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Ask."
