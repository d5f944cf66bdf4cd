"""No request body gets a 5xx."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.tools import CLOCK, WEATHER
from tune.engine import SamplingParams
from tune.engine.frontend.chat.conversation import Conversation
from tune.engine.server.openai.bodies import GenerationOptions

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


def fields(values, most):
    pairs = st.sampled_from(sorted(PLAUSIBLE)).flatmap(lambda name: st.tuples(st.just(name), values(name)))
    return st.lists(pairs, max_size=most).map(dict)


BASES = {
    "/v1/completions": {"prompt": "hello", "max_tokens": 4},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 4},
    "/tokenize": {"messages": [{"role": "user", "content": "hello"}]},
    "/detokenize": {"tokens": [5]},
}


@pytest.mark.parametrize("path", BASES)
def test_no_body_gets_a_5xx(http, path):
    statuses = set()

    @settings(max_examples=500, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(fields(PLAUSIBLE.get, 4), fields(lambda _: ANYTHING, 1))
    def send(plausible, wild):
        response = http.post(path, content=json.dumps(BASES[path] | plausible | wild))
        statuses.add(response.status_code)
        if response.status_code != 200:
            assert response.status_code in (400, 404) and response.json()["error"]["param"] is not None

    send()
    assert {200, 400} <= statuses
    assert http.get("/health").status_code == 200
