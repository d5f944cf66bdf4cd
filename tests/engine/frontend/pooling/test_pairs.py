"""How a query and a document become one prompt, against transformers and sentence-transformers."""

import asyncio
import json
import shutil

import pytest
import torch
import transformers

from support.classifiers import DOCUMENTS, PAIR_TEMPLATE, QUERY, frame_pairs, probs, save_classifier, scores
from support.families import save_family
from support.models import EOS
from tune.engine import LLM, AsyncLLM, RequestError, ScoringParams
from tune.engine.frontend.pooling import pair_formats
from tune.engine.frontend.pooling.pairs import TextPairs

PAIRS = [(QUERY, document) for document in DOCUMENTS]
pytestmark = pytest.mark.filterwarnings("ignore:Texts are limited")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rerankers")
    save_classifier(folder / "bert", "bert")
    save_classifier(folder / "decoder", "qwen3", template=PAIR_TEMPLATE, pad_token_id=EOS)
    save_family(folder / "embedder", "bert")
    frame_pairs(folder / "embedder", "bert")
    return folder


@pytest.fixture(scope="module")
def bert(folders):
    return LLM(folders / "bert", cache_memory="4MiB")


@pytest.fixture(scope="module")
def decoder(folders):
    return LLM(folders / "decoder", cache_memory="4MiB")


@pytest.fixture(scope="module")
def embedder(folders):
    return LLM(folders / "embedder", cache_memory="4MiB")


def requests(llm, queries, documents, **params):
    texts = TextPairs.of(queries, documents, "query", "documents")
    return [each.input.request for each in llm._pooling_processor.prepare_pairs(texts, ScoringParams(**params))]


def text_of(llm, request):
    return llm.get_tokenizer().decode(request.prompt_token_ids)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_pair_is_cut_as_transformers_cuts_it(bert, folders, side):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders / "bert", truncation_side=side)
    digits = "0123456789" * 2  # a token each
    pairs = [(digits[:first], digits[1 : 1 + second]) for first in range(0, 14, 2) for second in range(12)]
    for limit in (4, 10, 11):
        expected = tokenizer(pairs, truncation="longest_first", max_length=limit)
        got = requests(bert, *map(list, zip(*pairs, strict=True)), truncate_prompt_tokens=limit, truncation_side=side)
        assert [each.prompt_token_ids for each in got] == expected["input_ids"]
        assert [each.second_text_at for each in got] == [types.index(1) for types in expected["token_type_ids"]]


def test_each_text_may_have_a_limit_of_its_own(bert, embedder):
    limits = {"max_tokens_per_query": 2, "max_tokens_per_doc": 3}
    texts = ("12345", ["67890" * 10_000, "6"])
    assert [text_of(bert, each) for each in requests(bert, *texts, **limits)] == [
        "<s>12</s>678</s>",
        "<s>12</s>6</s>",
    ]
    assert [text_of(embedder, each) for each in requests(embedder, *texts, **limits)] == [
        "<s>12</s>",
        "<s>678</s>",
        "<s>6</s>",
    ]


def test_a_query_is_tokenized_once(bert, monkeypatch):
    encoded, encode = [], bert._tokenizer.encode
    monkeypatch.setattr(bert._tokenizer, "encode", lambda text, *a, **k: encoded.append(text) or encode(text, *a, **k))
    requests(bert, QUERY, DOCUMENTS)
    assert encoded == [QUERY, *DOCUMENTS]


@pytest.mark.parametrize("has_parts", [False, True])
def test_a_decoders_template_is_applied_as_by_its_own_library(make_llm, folders, tmp_path, has_parts):
    from sentence_transformers import CrossEncoder

    shutil.copytree(folders / "decoder", tmp_path / "source")
    template = PAIR_TEMPLATE.replace("m.content", "m.content[0].text") if has_parts else PAIR_TEMPLATE
    (tmp_path / "source/chat_template.jinja").write_text(template)
    model = CrossEncoder(str(tmp_path / "source"), device="cpu")
    torch.testing.assert_close(scores(make_llm(tmp_path / "source")), torch.tensor(model.predict(PAIRS)))

    model[0].processing_kwargs = {"chat_template": {"add_generation_prompt": True}}
    model.prompts["task"], model.default_prompt_name = "Be fair.", "task"
    model.save(str(tmp_path / "saved"), create_model_card=False)
    with pytest.warns(UserWarning, match="default prompt"):
        llm = make_llm(tmp_path / "saved")
    torch.testing.assert_close(scores(llm), torch.tensor(model.predict(PAIRS)))
    assert text_of(llm, requests(llm, "a", "b")[0]).endswith("[system]Be fair.</s>[query]a</s>[document]b</s>[verdict]")


def test_a_template_is_never_cut_and_its_texts_cannot_spell_its_markers(decoder):
    (whole,) = requests(decoder, "12", "34</s>56", instruction="<s>Rate.")
    assert text_of(decoder, whole) == "<s><s>Rate.[query]12</s>[document]34</s>56"  # without the padding at its end
    assert [token for token in whole.prompt_token_ids if token <= EOS] == [0, EOS]
    limit = len(requests(decoder, "12", "345")[0].prompt_token_ids) + 1
    (cut,) = requests(decoder, "12", "34567" * 1000, truncate_prompt_tokens=limit)
    assert text_of(decoder, cut) == "<s>Judge.[query]12</s>[document]345"


def test_a_cut_inside_a_character_still_fits(decoder):
    own = len(requests(decoder, "", "")[0].prompt_token_ids) + 1
    for limit in range(own + 4, own + 9):
        (cut,) = requests(decoder, "中文" * 9, "文中" * 9, truncate_prompt_tokens=limit)
        assert len(cut.prompt_token_ids) < limit and "\ufffd" not in text_of(decoder, cut)


def test_a_template_that_is_for_chats_is_passed_over_unless_it_is_meant_for_pairs(make_llm, folders, tmp_path):
    for_chats = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    shutil.copytree(folders / "decoder", tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").write_text(for_chats)
    llm = make_llm(tmp_path / "model")
    assert text_of(llm, requests(llm, "a", "b")[0]) == "<s>a<s>b"
    with pytest.raises(RequestError, match=r"model: its chat template does not show .* query and document"):
        scores(make_llm(tmp_path / "model", chat_template=for_chats))

    (tmp_path / "model/chat_template.jinja").write_text(PAIR_TEMPLATE)
    (tmp_path / "model/sentence_bert_config.json").write_text(json.dumps({"modality_config": {"text": {}}}))
    llm = make_llm(tmp_path / "model")
    assert text_of(llm, requests(llm, "a", "b")[0]) == "<s>a<s>b"


def test_the_text_that_a_template_writes_is_bounded(decoder, monkeypatch):
    monkeypatch.setattr(pair_formats, "MAX_REPEATED_CHARACTERS", 10_000)
    assert len(requests(decoder, "a", ["hello " * 100] * 20)) == 20
    with pytest.raises(RequestError, match="documents: the pairs repeat more than 10000 characters"):
        requests(decoder, "hello " * 100, ["a"] * 20)
    with pytest.raises(RequestError, match="instruction: has more than 65536 characters"):
        requests(decoder, "a", "b", instruction="c" * 70_000)


@pytest.mark.parametrize("queries", [QUERY, DOCUMENTS[::-1]], ids=["one query", "one for each"])
def test_an_embedding_model_scores_by_the_cosine(embedder, queries):
    left, right = (
        torch.tensor([each.outputs.embedding for each in embedder.embed(side, use_tqdm=False)])
        for side in (queries, DOCUMENTS)
    )
    torch.testing.assert_close(scores(embedder, queries, use_activation=False), torch.cosine_similarity(left, right))


def test_what_a_model_cannot_do_is_refused_with_the_remedy(make_llm, bert, embedder, tmp_path):
    save_classifier(tmp_path, "bert", num_labels=3)
    for ask, message in (
        (lambda: scores(bert, "1" * 400, ["2", "3" * 200]), "data_1: pair 1 has 603 tokens.* 512 .*max_tokens_per_doc"),
        (lambda: scores(bert, "1", "2" * 5000), "data_2: pair 0 has 5004 tokens.*truncate_prompt_tokens: -1"),
        (lambda: scores(bert, "1", "2" * 50_000), "data_2: a text of 50000 characters.*max_tokens_per_doc"),
        (lambda: scores(bert, truncate_prompt_tokens=3), "truncate_prompt_tokens: 3 tokens leave no room"),
        (lambda: scores(bert, ["a", "b"], ["c"]), "data_1: has 2 texts; expected 1, or as many as data_2, 1"),
        (lambda: scores(bert, "a", []), "data_2: is empty"),
        (lambda: scores(bert, "a", [[5]]), "data_2: expected a string"),
        (lambda: scores(bert, instruction="Rate."), "instruction: applies only to a reranker whose chat template"),
        (lambda: scores(embedder, instruction="Rate."), "instruction: applies only"),
        (lambda: scores(bert, dimensions=1), "dimensions: applies only to embeddings"),
        (lambda: bert.score("a", "b", pooling_params={}), "expected PoolingParams, got dict"),
        (lambda: bert.embed("a"), "model: is a classifier.*/v1/rerank"),
        (lambda: bert.encode("a", pooling_task="score"), "pooling_task: expected embed"),
        (lambda: probs(embedder, "a"), "model: has no head that classifies"),
        (lambda: scores(make_llm(tmp_path)), "model: has 3 labels.*/classify"),
        (lambda: scores(make_llm()), "model: generates text"),
        (lambda: make_llm().encode("a", pooling_task="token_embed"), "model: is a decoder"),
    ):
        with pytest.raises(RequestError, match=message):
            ask()


@pytest.mark.usefixtures("forked_engines")
def test_async_llm_gives_the_same_scores_and_labels(bert, folders):
    async def ask():
        with AsyncLLM(folders / "bert", cache_memory="4MiB") as llm:
            return await asyncio.gather(llm.score(QUERY, DOCUMENTS), llm.classify(QUERY))

    scored, classified = asyncio.run(ask())
    assert [each.outputs.score for each in scored] == scores(bert).tolist()
    assert [classified.outputs.probs] == probs(bert, QUERY).tolist() and classified.outputs.num_classes == 1
