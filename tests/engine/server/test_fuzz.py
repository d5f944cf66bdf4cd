"""No request body gets a 5xx."""

import json
import re

import httpx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.classifiers import save_classifier
from support.commands import up
from support.tools import CLOCK, WEATHER
from tune.engine import SamplingParams
from tune.engine.frontend.chat.conversation import Conversation
from tune.engine.server.openai.options import GenerationOptions

pytestmark = pytest.mark.slow

ROLES = ["user", "assistant", "tool"]
WORDS = ["type", "function", "name", "arguments", "parameters", "properties", "required", "$ref", "#", "object", "text"]
WORDS += ["role", *ROLES, "content", "tool_calls", "json", "regex", "schema", "auto", "5", "\ud800"]
TEXT = st.sampled_from(WORDS) | st.text(max_size=6)
NUMBERS = st.integers(-2, 5) | st.sampled_from([0.5, 1e-40, 1e300, -1e300, 299, 300, 2**63, 10**30])
ANYTHING = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)
OBJECTS = st.dictionaries(TEXT, ANYTHING, max_size=3)
IDS = st.lists(st.integers(0, 299), min_size=1, max_size=20)


def shaped(**fields):
    return st.fixed_dictionaries(fields)


# Values of the right shape, which get past the first checks.
CALLS = st.lists(shaped(function=shaped(name=TEXT, arguments=ANYTHING)), max_size=2)
PLAUSIBLE = {
    name: st.booleans() if "bool" in str(field.annotation) else st.integers(0, 3)
    for name, field in (
        SamplingParams.model_fields | GenerationOptions.model_fields | Conversation.model_fields
    ).items()
} | {
    "prompt": TEXT | IDS | st.lists(TEXT | IDS, max_size=3),
    "messages": st.lists(shaped(role=st.sampled_from(ROLES), content=TEXT, tool_calls=CALLS), max_size=3),
    "tools": st.lists(st.sampled_from([WEATHER, CLOCK]) | shaped(function=shaped(name=TEXT, parameters=OBJECTS))),
    "tool_choice": st.sampled_from(["none", "auto", "required", {"type": "function", "function": CLOCK["function"]}]),
    "response_format": shaped(type=st.just("json_schema"), json_schema=shaped(schema=OBJECTS)),
    "structured_outputs": shaped(regex=TEXT) | shaped(json=OBJECTS) | shaped(choice=st.lists(TEXT, max_size=3)),
    "guided_grammar": TEXT | TEXT.map("start: {}".format),
    "logit_bias": st.dictionaries(st.integers(0, 300).map(str), NUMBERS, max_size=3),
    "stream_options": shaped(include_usage=st.booleans(), continuous_usage_stats=st.booleans()),
    "chat_template_kwargs": OBJECTS,
    **dict.fromkeys(["stop", "bad_words"], st.lists(TEXT, max_size=3)),
    **dict.fromkeys(["stop_token_ids", "allowed_token_ids", "tokens"], IDS),
    **dict.fromkeys(["cache_salt", "reasoning_effort", "best_of", "return_token_strs"], TEXT),
}


def typed(*types, **fields):
    """Objects of one of these types, with any of the fields."""
    return st.fixed_dictionaries({"type": st.sampled_from(types)}, optional=fields)


NAMES = st.sampled_from(["f", "g", ""])
PARTS = st.lists(typed("input_text", "output_text", "reasoning_text", "input_image", text=TEXT), max_size=2)
CALLED = {"call_id": TEXT, "name": NAMES, "namespace": NAMES, "arguments": TEXT, "input": TEXT, "output": TEXT | PARTS}
ITEMS = (
    shaped(role=st.sampled_from(ROLES), content=TEXT | PARTS)
    | typed("function_call", "function_call_output", "custom_tool_call", **CALLED)
    | typed("reasoning", "item_reference", id=TEXT, content=PARTS, summary=ANYTHING, encrypted_content=TEXT)
)
FUNCTIONS = typed(
    "function", "custom", "web_search", name=NAMES, parameters=OBJECTS, format=OBJECTS, strict=st.booleans()
)
OF_RESPONSES = {
    "input": st.lists(ITEMS, max_size=3),
    "tools": st.lists(FUNCTIONS | typed("namespace", name=NAMES, tools=st.lists(FUNCTIONS, max_size=2)), max_size=2),
    "tool_choice": st.just("required") | typed("function", "allowed_tools", name=NAMES, mode=TEXT, tools=ANYTHING),
    "text": shaped(format=typed("json_schema", "json_object", schema=OBJECTS)),
    "reasoning": shaped(effort=TEXT),
    "include": st.just(["reasoning.encrypted_content"]),
    **dict.fromkeys(["instructions", "previous_response_id"], TEXT),
    **dict.fromkeys(["stream", "store", "parallel_tool_calls"], st.booleans()),
}
BLOCKS = st.lists(
    shaped(type=st.just("text"), text=TEXT)
    | typed("tool_use", "tool_result", id=TEXT, name=NAMES, input=OBJECTS, tool_use_id=TEXT, content=ANYTHING)
    | typed("thinking", "document", "image", thinking=TEXT, signature=TEXT, source=ANYTHING),
    max_size=3,
)
OF_MESSAGES = {
    "messages": st.lists(
        shaped(role=st.sampled_from(["user", "assistant", "system"]), content=TEXT | BLOCKS), max_size=3
    ),
    "system": TEXT | BLOCKS,
    "tools": st.lists(shaped(name=NAMES, input_schema=OBJECTS) | typed("web_search_1", name=NAMES), max_size=2),
    "tool_choice": typed("auto", "any", "tool", "none", name=NAMES),
    "thinking": typed("enabled", "adaptive", budget_tokens=NUMBERS, display=TEXT),
    "output_config": shaped(format=typed("json_schema", schema=OBJECTS)),
    "stop_sequences": st.lists(TEXT, max_size=2),
    "stream": st.booleans(),
}
TEXTS = TEXT | IDS | st.lists(TEXT | IDS, max_size=3)
OF_RETRIEVAL = {
    **dict.fromkeys(["input", "query", "documents", "text_1", "text_2"], TEXTS),
    **dict.fromkeys(["top_n", "dimensions", "truncate_prompt_tokens", "max_tokens_per_doc"], NUMBERS),
    "messages": PLAUSIBLE["messages"],
    "truncation_side": st.sampled_from(["left", "right"]),
    "encoding_format": st.sampled_from(["float", "base64"]),
    "task": st.sampled_from(["embed", "token_embed", "classify"]),
}


def fields(names, values, most):
    pairs = st.sampled_from(sorted(names)).flatmap(lambda name: st.tuples(st.just(name), values(name)))
    return st.lists(pairs, max_size=most).map(dict)


HELLO = [{"role": "user", "content": "hello"}]
# For each route: a good body, and values for its fields.
ROUTES = {
    "/v1/completions": ({"prompt": "hello", "max_tokens": 4}, PLAUSIBLE),
    "/v1/chat/completions": ({"messages": HELLO, "max_tokens": 4}, PLAUSIBLE),
    "/tokenize": ({"messages": HELLO}, PLAUSIBLE),
    "/detokenize": ({"tokens": [5]}, PLAUSIBLE),
    "/v1/responses": ({"input": "hello", "max_output_tokens": 4}, OF_RESPONSES),
    "/v1/messages": ({"messages": HELLO, "max_tokens": 4}, OF_MESSAGES),
    "/v1/messages/count_tokens": ({"messages": HELLO}, OF_MESSAGES),
    "/v1/embeddings": ({"input": "hello"}, OF_RETRIEVAL),
    "/pooling": ({"input": "hello"}, OF_RETRIEVAL),
    "/invocations": ({"input": "hello"}, OF_RETRIEVAL),
}
OF_A_CLASSIFIER = {
    "/v1/rerank": ({"query": "fox", "documents": ["dog"]}, OF_RETRIEVAL),
    "/v1/score": ({"text_1": "fox", "text_2": "dog"}, OF_RETRIEVAL),
    "/classify": ({"input": "fox"}, OF_RETRIEVAL),
}


def fuzz(http, path, base, values):
    statuses = set()

    @settings(max_examples=500, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(fields(values, values.get, 4), fields(values, lambda _: ANYTHING, 1))
    def send(plausible, wild):
        response = http.post(path, content=json.dumps(base | plausible | wild))
        statuses.add(response.status_code)
        if response.status_code != 200:
            assert response.status_code in (400, 404)
            assert re.match(r"(prompt is too long: )?[^:]+: ", response.json()["error"]["message"])  # names a field

    send()
    assert {200, 400} <= statuses
    assert http.get("/health").status_code == 200


@pytest.mark.parametrize("path", ROUTES)
def test_no_body_gets_a_5xx(http, path):
    fuzz(http, path, *ROUTES[path])


def test_no_body_gets_a_5xx_from_a_classifier(tmp_path):
    save_classifier(tmp_path / "model", "bert")
    with up(tmp_path / "model", "cache.memory=16MiB") as server, httpx.Client(base_url=server.url) as http:
        for path, (base, values) in OF_A_CLASSIFIER.items():
            fuzz(http, path, base, values)
