"""Schemas as generators write them get answers that validate. The model is random, and so tries every corner."""

import json
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from tune.engine import LLM, RequestError, SamplingParams, StructuredOutputsParams
from tune.engine.grammar.schemas.patterns import enforceable_patterns
from tune.engine.grammar.schemas.validation import SchemaChecker

FLAG = {"type": "boolean"}
WORD = {"type": "string", "maxLength": 5}


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, cache_memory="16MiB")


def choices(llm, schema, n=8):
    params = SamplingParams(
        n=n, seed=0, temperature=3, max_tokens=300, structured_outputs=StructuredOutputsParams(json=schema)
    )
    return llm.generate("hello", params, use_tqdm=False)[0].outputs


@pytest.mark.parametrize(
    "schema",
    [
        {"anyOf": [{"not": {}}, FLAG]},
        FLAG | {"$schema": "http://json-schema.org/draft-07/schema#", "deprecated": True, "x-order": 1},
        *(WORD | {"format": name} for name in ("path", "password", "binary")),
        {"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True, "minItems": 2},
        {"type": "string", "pattern": "^(?=.*[0-9])(?=.*[a-c])[0-9a-c]{3}$"},
        {"type": "string", "pattern": r"^\b[a-c]{2}\b$"},
        {"oneOf": [{"const": 1}, FLAG]},
        {"type": "array", "items": [FLAG, {"type": "null"}], "additionalItems": False},
        {"type": "integer", "minimum": 0, "maximum": 9007199254740991},
    ],
    ids=lambda schema: json.dumps(schema)[:50],
)
def test_every_answer_validates(llm, schema):
    for choice in choices(llm, schema):
        assert choice.finish_reason == "stop"
        jsonschema.Draft7Validator(schema).validate(json.loads(choice.text))


def test_pydantic_takes_the_answers_to_its_own_schema(llm):
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"]

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"]
        tricks: set[Literal["sit", "beg"]]

    class Pet(pydantic.BaseModel):
        id: pydantic.UUID4
        animal: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]

    pets = [Pet.model_validate_json(choice.text) for choice in choices(llm, Pet.model_json_schema())]
    assert {type(pet.animal) for pet in pets} == {Cat, Dog}


def test_an_object_has_only_the_keys_that_it_names_unless_it_allows_others(llm):
    def keys(schema):
        return {key for choice in choices(llm, schema, n=16) for key in json.loads(choice.text)}

    named = {"type": "object", "properties": {"a": FLAG}}
    assert keys(named) == keys({"allOf": [named]}) == {"a"}
    assert keys({"allOf": [named, {"properties": {"b": FLAG}}]}) == {"a", "b"}
    assert keys(named | {"patternProperties": {"^x$": FLAG}, "additionalProperties": False}) == {"a", "x"}


def test_an_answer_that_breaks_what_no_grammar_enforces_is_an_error(llm):
    with pytest.warns(match="no grammar enforces"):
        (choice,) = choices(
            llm, {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}, n=1
        )
    assert choice.finish_reason == "error"


def test_a_reference_to_another_document_is_refused(llm):
    with pytest.raises(RequestError, match="names nothing in this schema"):
        choices(llm, {"$ref": "https://example.com/schema.json"})


@pytest.mark.parametrize(
    ("pattern", "widened"),
    [
        ("^a(?!b)[(?=]c", ["^a[(?=]c"]),
        ("^(?=.*x)a|b", ["^a|b"]),
        ("^(?=.*(x|y)).{2}$", ["^.{2}$", "^(?:.*(x|y))"]),
        (r"(a)\1", []),
    ],
)
def test_a_pattern_is_widened_to_what_can_be_enforced(pattern, widened):
    assert enforceable_patterns(pattern) == widened


def test_a_check_that_would_take_for_ever_gives_up():
    schema = {"pattern": r"^(?=a)(a|aa)+(\1)?$"}
    assert "takes over" in SchemaChecker().fault_in(json.dumps("a" * 80 + "b"), schema)


@pytest.mark.parametrize(
    ("schema", "answer", "is_valid"),
    [
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, "1234567890123456789", True),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, str(2**63), False),
        ({"type": "number", "multipleOf": 0.01, "not": {"const": 0}}, "0.07", True),
        ({"type": "string", "nullable": True, "not": {"const": ""}}, "null", True),
    ],
)
def test_the_grammar_takes_an_answer_and_the_check_then_judges_it(llm, schema, answer, is_valid):
    generation = llm._input_processor.prepare("a", SamplingParams(structured_outputs={"json": schema}))
    constraint = llm._compiler.submit(generation.input.request.grammar).constraint()
    assert constraint.try_advance(generation.tokenizer.encode(answer, "text", add_special_tokens=False))
    assert (SchemaChecker().fault_in(answer, schema) is None) == is_valid


def test_a_schema_that_would_grow_quadratically_is_refused(llm):
    wide = {"properties": {f"a{index}": {} for index in range(1000)}}
    properties = {f"b{index}": {"$ref": "#/$defs/wide", "required": []} for index in range(1000)}
    with pytest.raises(RequestError, match="name more than 131072 properties"):
        choices(llm, {"properties": properties, "$defs": {"wide": wide}})
