"""A random model knows no format, so whatever shape its output has comes from the grammar."""

import json
import re
import shutil

import jsonschema
import pytest
from transformers import AutoTokenizer

from support.models import EOS, VOCAB_SIZE
from support.templates import HERMES_CALL, LLAMA_CALL, template
from support.tools import CLOCK, THINKING, WEATHER
from tune.engine import LLM, RequestError, SamplingParams, StructuredOutputsParams
from tune.engine.grammar.matcher import GrammarConstraint

HERMES = template(HERMES_CALL, separator="↵", thought="")
LLAMA3 = template(LLAMA_CALL, separator="; ", thought="")
HELLO = [{"role": "user", "content": "hello"}]
NAMED = {
    "properties": {"name": {"enum": ["Ada"]}},
    "required": ["name"],
    "additionalProperties": False,
    "type": "object",
}


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, cache_memory="16MiB")


def guided(max_tokens=400, **kind):
    return SamplingParams(n=8, seed=0, max_tokens=max_tokens, structured_outputs=StructuredOutputsParams(**kind))


def texts(outputs):
    assert [choice.finish_reason for choice in outputs[0].outputs] == ["stop"] * len(outputs[0].outputs)
    return [choice.text for choice in outputs[0].outputs]


@pytest.mark.parametrize(
    ("kind", "pattern"),
    [
        ({"choice": ["yes", 'a "no"', "🦊/\\", "yes, but"]}, r'yes|a "no"|🦊/\\|yes, but'),
        ({"regex": r"\d{3}/[a-cé]{2,4}"}, r"[0-9]{3}/[a-cé]{2,4}"),
        ({"grammar": 'start: item ("," item)~2\nitem: "a" | /[0-9]/'}, r"[a0-9](,[a0-9]){2}"),
        ({"grammar": '?start: "a" | "b"'}, "a|b"),
        ({"grammar": 'root ::= "(" digit{1,3} ")"\ndigit ::= [0-9]'}, r"\([0-9]{1,3}\)"),
        ({"json": json.dumps(NAMED), "disable_any_whitespace": True}, r'\{"name":"Ada"\}'),
    ],
)
def test_each_kind_of_grammar_is_followed(llm, kind, pattern):
    found = texts(llm.generate("hello", guided(**kind), use_tqdm=False))
    assert all(re.fullmatch(pattern, text) for text in found), found
    assert "json" in kind or len(set(found)) > 1


def test_a_model_that_loves_whitespace_still_closes_its_object(llm, tiny):
    blanks = [AutoTokenizer.from_pretrained(tiny).encode(blank, add_special_tokens=False)[0] for blank in " \n\t"]
    params = guided(json=NAMED).changed(logit_bias=dict.fromkeys(blanks, 100))
    for text in texts(llm.generate("hello", params, use_tqdm=False)):
        assert json.loads(text) == {"name": "Ada"} and len(text) > len('{"name":"Ada"}')


def test_a_complete_output_ends_even_if_eos_is_ignored_or_held_back(llm):
    params = guided(choice=["ok"]).changed(ignore_eos=True, min_tokens=9)
    assert texts(llm.generate("hello", params, use_tqdm=False)) == ["ok"] * 8


def test_slow_masks_take_turns_so_that_others_go_on_and_no_token_changes(make_llm, monkeypatch):
    prompts, each = [[5] * 32, "hello"], [guided(regex="[a-z]{20}").changed(prompt_logprobs=0), SamplingParams(seed=1)]
    expected, mask, masks = make_llm().generate(prompts, each, use_tqdm=False), GrammarConstraint.mask, []

    def slow_mask(constraint):
        masks.append(mask(constraint))
        constraint.cost_s = 0.1
        return masks[-1]

    monkeypatch.setattr(GrammarConstraint, "mask", slow_mask)
    llm, masks_by_step = make_llm(), []
    step = llm.core.step
    llm.core.step = lambda: (masks_by_step.append(len(masks)), step())[1]
    assert llm.generate(prompts, each, use_tqdm=False) == expected
    assert masks_by_step == list(range(len(masks_by_step)))


def chain(length, last):
    links = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/a0", "$defs": links | {f"a{length}": last}}


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ({"json": {"type": "colour"}}, "colour"),
        ({"json": {"$ref": "#"}}, "back to itself"),
        ({"json": {"properties": {"rare": {"$ref": "#/$defs/x"}}, "$defs": {"x": {"$ref": "#/$defs/x"}}}}, "itself"),
        ({"json": {"anyOf": [{"$ref": "#"}]}}, "cannot be enforced"),
        ({"json": {"type": "string", "pattern": "("}}, "unclosed group"),
        ({"json": {"enum": [1, {"id": 2**53 + 1}]}}, "would be rounded"),
        ({"json": "[]"}, "JSON Schema object"),
        ({"json": {"enum": ["x" * 600_000]}}, "the most is 524288"),
        ({"json": chain(7000, {"type": "integer"})}, "too complex"),  # overflows llguidance's stack
        pytest.param({"regex": "a?" * 50_000}, "too complex", marks=pytest.mark.slow),  # would take minutes
        ({"regex": "(?=a)a"}, "look-around"),
        ({"grammar": "root ::= missing"}, "missing"),
        ({"grammar": "root ::= " + "(" * 100_000}, "GBNF"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_faulty_grammar_is_refused_and_harms_nothing(llm, kind, message):
    with pytest.raises(RequestError, match=f"(?s)^structured_outputs: .*{message}"):
        llm.generate(["hello", "world"], [SamplingParams(), guided(**kind)], use_tqdm=False)
    assert not llm.core.has_work
    assert texts(llm.generate("hello", guided(json=chain(50, {"const": 1})), use_tqdm=False)) == ["1"] * 8


@pytest.fixture(params=["text", "tokens"])
def tagged(request, tiny, tmp_path):
    """The tiny model, with tags that are plain text or that are its last tokens."""
    folder = shutil.copytree(tiny, tmp_path / "model")
    if request.param == "tokens":
        definition = json.loads((folder / "tokenizer.json").read_text())
        model, tags = definition["model"], ["<think>", "</think>", "<tool_call>", "</tool_call>"]
        model["vocab"] = {piece: index for piece, index in model["vocab"].items() if index < VOCAB_SIZE - 4}
        model["merges"] = model["merges"][:-4]
        for index, tag in enumerate(tags, VOCAB_SIZE - 4):
            definition["added_tokens"].append(definition["added_tokens"][0] | {"id": index, "content": tag})
        (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder


def is_allowed(token, mask):
    return mask is None or bool(mask[token // 8] >> token % 8 & 1)


def allows(llm, text, params, **fields):
    """Says whether a chat request's grammar takes a text as its whole output."""
    generation = llm._input_processor.prepare({"messages": HELLO, **fields}, params)
    constraint = llm._compiler.submit(generation.input.request.grammar).constraint()
    for token in generation.tokenizer.encode(text, "text", add_special_tokens=False):
        if not is_allowed(token, constraint.mask()):
            return False
        constraint.advance(token)
    return is_allowed(EOS, constraint.mask())


def test_a_grammar_starts_after_the_reasoning(make_llm, tagged):
    llm, params = make_llm(tagged, chat_template=THINKING), guided(json=NAMED)
    answer, reasoning = '{"name": "Ada"}', 'hm, {"no": 1}\n</think>\n\n'
    forced, off = (params.changed(chat_template_kwargs=k) for k in ({"forced": True}, {"enable_thinking": False}))
    outputs = [answer, f"<think>{reasoning}{answer}", reasoning + answer, f"<think>{reasoning}free text"]
    assert [allows(llm, text, params) for text in outputs] == [True, True, False, False]
    assert [allows(llm, text, forced) for text in outputs[::2]] == [False, True]
    assert [allows(llm, text, off) for text in outputs] == [True, False, False, False]
    assert not allows(make_llm(tagged), outputs[1], params)  # a model that does not think


@pytest.mark.parametrize("source", [HERMES, LLAMA3], ids=["hermes", "llama3"])
def test_forced_calls_are_in_the_models_own_format(make_llm, tagged, source):
    llm, params = make_llm(tagged, chat_template=source), SamplingParams(n=12, seed=0, temperature=5, max_tokens=300)
    fields = {"tools": [WEATHER, CLOCK], "tool_choice": "required", "parallel_tool_calls": False}
    pattern, key = (
        ("<tool_call>\n(.*)\n</tool_call>", "arguments")
        if source == HERMES
        else (r"(?:<.python_tag.>)?(.*)", "parameters")
    )
    calls = [
        json.loads(re.fullmatch(pattern, text.lstrip(), re.S)[1]) for text in texts(llm.chat(HELLO, params, **fields))
    ]
    for call in calls:
        is_clock = call["name"] == "get_time"
        jsonschema.validate(call[key], {"const": {}} if is_clock else WEATHER["function"]["parameters"])
    assert {call["name"] for call in calls} == {"get_weather", "get_time"}


@pytest.mark.parametrize("source", [HERMES, LLAMA3], ids=["hermes", "llama3"])
def test_with_auto_a_strict_function_and_an_answers_schema_both_hold(make_llm, tagged, source):
    def call(days):
        form = '{"name": "get_weather", "KEY": {"city": "Oslo", "days": DAYS}}'.replace("DAYS", str(days))
        tagged_form = f"<tool_call>\n{form.replace('KEY', 'arguments')}\n</tool_call>"
        return tagged_form if source == HERMES else form.replace("KEY", "parameters")

    llm, tools = make_llm(tagged, chat_template=source), [{"function": WEATHER["function"] | {"strict": True}}]
    outputs = [call(3), call(3) + ("\n" if source == HERMES else "; ") + call(4), call(99), "Hi", '{"name": "Ada"}']
    assert [allows(llm, text, SamplingParams(), tools=tools) for text in outputs[:4]] == [True, True, False, True]
    assert [allows(llm, text, guided(json=NAMED), tools=tools) for text in outputs] == [True, True, False, False, True]


@pytest.mark.parametrize("text", ["<think>", "a </think> b", "<s>", "x</s>"])
def test_a_grammar_may_spell_an_added_token(make_llm, tagged, text):
    llm = make_llm(tagged)
    for kind in ({"choice": [text]}, {"regex": text}):
        assert texts(llm.generate("hello", guided(**kind), use_tqdm=False)) == [text] * 8


@pytest.mark.parametrize("is_special", [True, False])
def test_grammars_work_with_a_token_that_the_model_has_no_row_for(make_llm, tiny, tmp_path, is_special):
    folder = shutil.copytree(tiny, tmp_path / "model")
    definition = json.loads((folder / "tokenizer.json").read_text())
    spelling = "<image>" if is_special else "picture"
    extra = {"id": VOCAB_SIZE, "content": spelling, "special": is_special}
    definition["added_tokens"].append(definition["added_tokens"][0] | extra)
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    outputs = make_llm(folder).generate("hello", guided(choice=[f"a {spelling}"]), use_tqdm=False)
    assert texts(outputs) == [f"a {spelling}"] * 8


def test_grammars_use_the_tokenizer_of_the_start(make_llm, tiny, tmp_path):
    llm = make_llm(folder := shutil.copytree(tiny, tmp_path / "model"))
    (folder / "tokenizer.json").write_text("{}")
    assert texts(llm.generate("hello", guided(choice=["the fox"]), use_tqdm=False)) == ["the fox"] * 8
