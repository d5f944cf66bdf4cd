"""The routes for embeddings, labels and scores, on real servers with tiny models."""

import base64
import json
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support.classifiers import DOCUMENTS, PAIR_TEMPLATE, QUERY, logits_of, save_classifier
from support.commands import metrics, up
from support.families import save_family
from support.marks import slow
from tune.engine.server.dialect.fields import field_names
from tune.engine.server.pooling.classify import ClassifyBody
from tune.engine.server.pooling.embeddings import EmbeddingBody
from tune.engine.server.pooling.raw import PoolingBody
from tune.engine.server.pooling.rerank import RerankBody
from tune.engine.server.pooling.score import ScoreBody

LABELS = {0: "bad", 1: "so-so", 2: "good"}
CHAT = [{"role": "user", "content": "hello"}]
MANY_CHATS = {"messages": [CHAT] * 2048, "chat_template_kwargs": {"unused": [0] * 100_000}}
MODELS = {
    "reranker": lambda folder: save_classifier(folder, "bert"),
    "embedder": lambda folder: save_family(folder, "roberta"),
    "classifier": lambda folder: save_classifier(folder, "qwen3", 3, PAIR_TEMPLATE, id2label=LABELS),
    "decoder reranker": lambda folder: save_classifier(folder, "qwen3", 1, PAIR_TEMPLATE, max_position_embeddings=4096),
}


class Served:
    def __init__(self, folder, model, server, http):
        self.folder, self.model, self.server, self.http = folder, model, server, http

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def logits(self, texts, **options):
        return logits_of(self.model, self.folder, texts, **options)


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Starts each model's server when it is first asked for."""
    started = {}

    def serve(name):
        if name not in started:
            folder = tmp_path_factory.mktemp("served")
            model = MODELS[name](folder / "model")
            arguments = (folder / "model", "cache.memory=16MiB", "server.served_model_name=m")
            server = stack.enter_context(up(*arguments, env={"TUNE_HOME": str(folder / "home")}))
            http = stack.enter_context(httpx.Client(base_url=server.url, timeout=60))
            started[name] = Served(folder / "model", model, server, http)
        return started[name]

    with ExitStack() as stack:
        yield serve


def approx(expected):
    return pytest.approx(np.asarray(expected), abs=5e-4)


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/v2/rerank"])
def test_rerank_returns_the_best_documents_first(serve, path):
    served = serve("reranker")
    expected = served.logits([(QUERY, each) for each in DOCUMENTS])[:, 0].sigmoid()
    answer = served.post(path, model="m", query=QUERY, documents=[{"text": DOCUMENTS[0], "id": 7}, *DOCUMENTS[1:]])
    best_first = expected.argsort(descending=True).tolist()
    assert answer["results"] == [
        {"index": index, "relevance_score": approx(expected[index]), "document": {"text": DOCUMENTS[index]}}
        for index in best_first
    ]
    top = served.post(path, query=QUERY, documents=DOCUMENTS, top_n=2, return_documents=False, rank_fields=None)
    assert top["results"] == [
        {key: each[key] for key in ("index", "relevance_score")} for each in answer["results"][:2]
    ]
    assert "/v1/rerank" in served.server.output


@pytest.mark.parametrize(
    "names", [("queries", "documents"), ("queries", "items"), ("text_1", "text_2"), ("data_1", "data_2")]
)
def test_score_takes_one_query_or_one_for_each_under_any_spelling(serve, names):
    served = serve("reranker")
    for queries, documents, pairs in (
        ("12", "345", [("12", "345")]),
        (["12"], ["345", "6"], [("12", "345"), ("12", "6")]),
        (["12", "7"], ["345", "6"], [("12", "345"), ("7", "6")]),
    ):
        answer = served.post("/v1/score", **{names[0]: queries, names[1]: documents}, use_activation=False)
        expected = served.logits(pairs)[:, 0]
        assert answer["data"] == [{"object": "score", "index": i, "score": approx(x)} for i, x in enumerate(expected)]
        assert answer["usage"]["prompt_tokens"] == sum(3 + len(first + second) for first, second in pairs)


def test_the_most_documents_are_answered_and_counted(serve):
    served = serve("reranker")
    before = metrics(served.server.url)["vllm:prompt_tokens_total"]
    answer = served.post("/v1/rerank", query="1", documents=["2", "3"] * 1024)
    assert sorted(each["index"] for each in answer["results"]) == list(range(2048))
    assert len({each["relevance_score"] for each in answer["results"]}) == 2
    assert metrics(served.server.url)["vllm:prompt_tokens_total"] - before == 2048 * 5


@pytest.mark.slow
def test_classify_names_the_likeliest_label_of_a_text_or_a_chat(serve):
    served = serve("classifier")
    expected = served.logits(DOCUMENTS).softmax(1)
    assert served.post("/classify", input=DOCUMENTS)["data"] == [
        {"index": index, "label": LABELS[each.argmax().item()], "probs": approx(each), "num_classes": 3}
        for index, each in enumerate(expected)
    ]
    (of_chat,) = served.post("/classify", messages=CHAT)["data"]
    assert of_chat["probs"] == approx(served.logits(["Judge.[user]hello</s>"]).softmax(1)[0])
    assert "bad, so-so, good" in served.server.output


def test_pooling_gives_a_classifiers_logits(serve):
    served = serve("reranker")
    answer = served.post("/pooling", input=QUERY, use_activation=False)
    assert answer["data"] == [{"object": "pooling", "index": 0, "data": approx(served.logits([QUERY])[0])}]


def test_pooling_gives_a_vector_for_the_text_or_for_each_token(serve):
    served = serve("embedder")
    states = served.model(torch.tensor([[0, 5, 6]])).last_hidden_state[0].detach()
    body = {"input": [0, 5, 6], "use_activation": False}
    assert served.post("/pooling", **body)["data"][0]["data"] == approx(states.mean(0))
    assert served.post("/pooling", **body, task="token_embed")["data"][0]["data"] == approx(states)
    (packed,) = served.post("/pooling", **body, task="token_embed", encoding_format="base64")["data"]
    assert np.frombuffer(base64.b64decode(packed["data"]), "<f4") == approx(states.flatten())


def test_a_chat_is_embedded_as_its_template_writes_it(serve):
    served = serve("embedder")

    def embed(**body):
        return [each["embedding"] for each in served.post("/v1/embeddings", **body)["data"]]

    closed, opened = embed(input=["[user]hello\n", "[user]hello\n[assistant]"])
    assert embed(messages=CHAT) == embed(input=CHAT) == [closed]
    assert embed(messages=[CHAT, CHAT], add_generation_prompt=True) == [opened, opened]
    assert served.post("/v1/embeddings", messages=CHAT)["created"] > 1.7e9


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_base64_has_the_type_and_the_byte_order_that_are_asked_for(serve, dtype):
    served = serve("embedder")
    expected = torch.tensor(
        served.post("/v1/embeddings", input=QUERY)["data"][0]["embedding"], dtype=getattr(torch, dtype)
    )
    little = expected.view(torch.uint8).view(len(expected), -1)
    for endianness, raw in (("little", little), ("big", little.flip(1))):
        body = {"encoding_format": "base64", "embed_dtype": dtype, "endianness": endianness}
        (written,) = served.post("/v1/embeddings", input=QUERY, **body)["data"]
        assert base64.b64decode(written["embedding"]) == raw.numpy().tobytes()


def test_an_embedding_model_reranks_by_the_cosine(serve):
    served = serve("embedder")
    query, *documents = (each["embedding"] for each in served.post("/v1/embeddings", input=[QUERY, *DOCUMENTS])["data"])
    results = served.post("/v1/rerank", query=QUERY, documents=DOCUMENTS)["results"]
    assert {each["index"]: each["relevance_score"] for each in results} == {
        index: approx(np.dot(query, each)) for index, each in enumerate(documents)
    }


RERANK = {"query": "a", "documents": ["b"]}


@pytest.mark.parametrize(
    ("model", "path", "body"),
    [
        ("reranker", "/v1/rerank", {"query": QUERY, "documents": DOCUMENTS}),
        ("reranker", "/v1/score", {"text_1": QUERY, "text_2": DOCUMENTS}),
        ("reranker", "/classify", {"input": DOCUMENTS}),
        ("embedder", "/v1/embeddings", {"input": DOCUMENTS}),
        ("embedder", "/v1/embeddings", {"messages": CHAT}),
        ("embedder", "/pooling", {"input": QUERY, "task": "token_embed"}),
    ],
)
def test_invocations_answers_as_the_route_that_the_body_is_for(serve, model, path, body):
    expected, invoked = (serve(model).post(each, **body) for each in (path, "/invocations"))
    assert invoked | {"id": expected["id"], "created": expected["created"]} == expected


@pytest.mark.parametrize(
    ("model", "path", "body", "field", "message"),
    [
        ("reranker", "/v1/rerank", {"documents": ["b"]}, "query", "expected a string"),
        ("reranker", "/v1/rerank", {"query": "a"}, "documents", "expected a string or"),
        ("reranker", "/v1/rerank", RERANK | {"documents": []}, "documents", "is empty"),
        ("reranker", "/v1/rerank", RERANK | {"documents": [{"title": "b"}]}, "documents", '{"text": STRING}'),
        ("reranker", "/v1/rerank", RERANK | {"documents": ["b"] * 2049}, "documents", "more than 2048"),
        ("reranker", "/v1/rerank", RERANK | {"documents": ["b", "1" * 600]}, "documents", "max_tokens_per_doc"),
        ("reranker", "/v1/rerank", RERANK | {"top_n": -1}, "top_n", "0"),
        ("reranker", "/v1/rerank", RERANK | {"topn": 1}, "topn", "did you mean top_n"),
        ("reranker", "/v1/rerank", RERANK | {"max_tokens_per_doc": -5}, "max_tokens_per_doc", "0"),
        ("reranker", "/v1/rerank", RERANK | {"rank_fields": ["title"]}, "rank_fields", "not supported"),
        ("reranker", "/v1/rerank", RERANK | {"priority": 1}, "priority", "scheduler.policy"),
        ("reranker", "/v1/rerank", RERANK | {"top_k": 1}, "top_k", "not supported"),
        ("reranker", "/v1/score", {"text_1": "a", "text_2": "b", "top_n": 1}, "top_n", "not supported"),
        ("reranker", "/v1/score", {"text_1": "a"}, "text_2", "expected a string"),
        ("reranker", "/v1/score", {"text_1": "a", "text_2": "b", "items": "c"}, "items", "cannot be combined"),
        ("reranker", "/v1/score", {"queries": ["a", "b"], "items": ["c"] * 3}, "queries", "as many as items, 3"),
        ("reranker", "/v1/embeddings", {"input": "a"}, "model", "/v1/rerank"),
        ("reranker", "/classify", {"messages": CHAT}, "messages", "no chat template"),
        ("reranker", "/pooling", {"input": "a", "task": "token_classify"}, "task", "token_embed"),
        ("embedder", "/classify", {"input": "a"}, "model", "/v1/embeddings"),
        ("embedder", "/v1/embeddings", {"input": "a", "messages": CHAT}, "messages", "cannot be combined"),
        ("embedder", "/v1/embeddings", {"input": "a", "add_generation_prompt": True}, "add_generation_prompt", "chat"),
        ("embedder", "/v1/embeddings", {"input": "a", "padding": "max_length"}, "padding", "not supported"),
        ("embedder", "/v1/embeddings", {"input": "a", "truncation_side": "top"}, "truncation_side", "left"),
        ("embedder", "/v1/embeddings", {"input": "a", "prompt_name": "query"}, "prompt_name", "not supported"),
        ("embedder", "/v1/embeddings", MANY_CHATS, "chat_template_kwargs", "1048576"),
        ("embedder", "/pooling", {"input": [[5] * 500] * 800, "task": "token_embed"}, "input", "split the request"),
        slow("decoder reranker", "/rerank", {"query": "1" * 4000, "documents": ["b"] * 2048}, "documents", "4194304"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_gets_a_400_that_names_its_field(serve, model, path, body, field, message):
    response = serve(model).http.post(path, json=body)
    assert response.status_code == 400
    assert response.json()["error"]["param"] == field and message in response.json()["error"]["message"]


BODIES = {
    "/v1/embeddings": (EmbeddingBody, {"input": "hello"}),
    "/pooling": (PoolingBody, {"input": "hello"}),
    "/classify": (ClassifyBody, {"input": "hello"}),
    "/v1/score": (ScoreBody, {"queries": "hello", "documents": "world"}),
    "/v1/rerank": (RerankBody, RERANK),
}
WORDS = ["text", "role", "content", "user", "left", "base64", "float16", "big", "token_embed", "m", "</s>", "\ud800"]
TEXT = st.sampled_from(WORDS) | st.text(max_size=6)
NUMBERS = st.integers(-2, 40) | st.sampled_from([0.5, 1e300, 299, 300, 2**63, 10**30])
ANYTHING = st.recursive(
    st.none() | st.booleans() | NUMBERS | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)
CHATS = st.lists(st.fixed_dictionaries({"role": TEXT, "content": TEXT}), max_size=2)
PROMPTS = TEXT | st.lists(st.integers(0, 300), max_size=5) | CHATS | st.fixed_dictionaries({"text": TEXT})


def plausible(name):
    """Returns values of the right shape, which get past the first checks."""
    if name in ("input", "messages", "query", "queries", "documents"):
        return PROMPTS | st.lists(PROMPTS, max_size=3)
    if name == "chat_template_kwargs":
        return st.dictionaries(TEXT, ANYTHING, max_size=2)
    if "_tokens" in name.replace("special_tokens", "") or name in ("top_n", "dimensions"):
        return NUMBERS
    return st.booleans() | TEXT


@pytest.mark.parametrize(
    ("model", "path", "num_examples"),
    [
        ("reranker", "/v1/rerank", 60),
        ("embedder", "/pooling", 60),
        *(slow("reranker", path, 500) for path in ("/v1/rerank", "/v1/score", "/classify", "/pooling")),
        *(slow("embedder", path, 500) for path in ("/v1/embeddings", "/pooling", "/v1/score")),
        slow("classifier", "/classify", 500),
        slow("decoder reranker", "/v1/rerank", 500),
    ],
)
def test_no_body_gets_a_5xx(serve, model, path, num_examples):
    http, statuses = serve(model).http, set()
    body_type, base = BODIES[path]
    names = st.sampled_from(sorted(field_names(body_type.records)))

    def fields(values, most):
        return st.lists(names.flatmap(lambda name: st.tuples(st.just(name), values(name))), max_size=most).map(dict)

    @settings(
        max_examples=num_examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(fields(plausible, 3), fields(lambda _: ANYTHING, 1))
    def send(likely, wild):
        response = http.post(path, content=json.dumps(base | likely | wild))
        statuses.add(response.status_code)
        if response.status_code != 200:
            assert response.status_code in (400, 404) and response.json()["error"]["param"] is not None

    send()
    assert {200, 400} <= statuses
    assert http.get("/health").status_code == 200
