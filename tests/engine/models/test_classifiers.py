"""Classifiers and rerankers against transformers and sentence-transformers."""

import json

import pytest
import torch
from transformers.models.auto import configuration_auto, modeling_auto

from support.classifiers import DOCUMENTS, PAIR_TEMPLATE, QUERY, frame_pairs, logits_of, probs, save_classifier, scores
from support.families import FAMILIES, save_family
from support.marks import slow, slow_except
from support.models import edit_json, random_prompt
from support.pretend_gpu import faithful_interpreter
from tune.engine import LLM, ConfigError
from tune.engine.models import families

CLASSIFYING = {
    configuration_auto.CONFIG_MAPPING_NAMES[kind]
    for kind in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
}
WITH_A_HEAD = [name for name, (config_name, _) in FAMILIES.items() if f"{config_name}Config" in CLASSIFYING]
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
PAIRS = [(QUERY, document) for document in DOCUMENTS]
pytestmark = pytest.mark.filterwarnings(
    "ignore:.* workers with", "ignore::RuntimeWarning", "ignore:Texts are limited", "ignore:The weights are random"
)


def assert_close(got, expected, tolerance=5e-4):
    torch.testing.assert_close(got, torch.as_tensor(expected), atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    """The folder of a BERT, and transformers' logits for PAIRS."""
    folder = tmp_path_factory.mktemp("reranker")
    return folder, logits_of(save_classifier(folder, "bert"), folder, PAIRS)[:, 0]


@pytest.mark.parametrize("family", slow_except(WITH_A_HEAD, quick=["bert", "roberta", "xlm-roberta", "qwen3", "gpt2"]))
def test_each_familys_head_matches_transformers(make_llm, tmp_path, family):
    model = save_classifier(tmp_path, family, num_labels=3)
    llm = make_llm(tmp_path, long_prefill_token_threshold=7)
    expected = logits_of(model, tmp_path, DOCUMENTS)
    assert_close(probs(llm, DOCUMENTS, use_activation=False), expected)
    assert_close(probs(llm, DOCUMENTS), expected.softmax(1))
    assert llm.info.labels == ("LABEL_0", "LABEL_1", "LABEL_2") and not llm.info.generates


@pytest.mark.parametrize("family", ["roberta", "qwen3"])
def test_pairs_match_transformers(make_llm, tmp_path, family):
    expected = logits_of(save_classifier(tmp_path, family), tmp_path, PAIRS)[:, 0]
    assert_close(scores(make_llm(tmp_path), use_activation=False), expected)


@pytest.mark.parametrize(
    "knobs",
    [{}, {"backend": "reference"}, {"enforce_eager": True}, {"tensor": 2, "pipeline": 2}, slow({"pipeline": 2})],
    ids=str,
)
@pytest.mark.usefixtures("forked_engines")
def test_a_bert_gives_its_second_text_the_second_type(reranker, knobs):
    llm = LLM(reranker[0], cache_memory="4MiB", **knobs)
    assert_close(scores(llm, use_activation=False), reranker[1])
    (pair,) = llm.score(QUERY, DOCUMENTS[0], use_tqdm=False)
    all_of_the_first_type = probs(llm, [pair.prompt_token_ids], use_activation=False)
    assert abs(all_of_the_first_type.item() - reranker[1][0]) > 0.01


@pytest.mark.slow
def test_a_reranker_matches_on_triton(make_llm, reranker):
    with faithful_interpreter():
        llm = make_llm(reranker[0], backend="triton", max_num_batched_tokens=100)
        assert_close(scores(llm, documents=DOCUMENTS[:2], use_activation=False), reranker[1][:2])


@pytest.mark.parametrize("knobs", [{"dtype": "bfloat16"}, {"quantization": "int8"}, slow({})], ids=str)
def test_a_score_is_the_same_in_any_batch_and_on_any_threads(make_llm, reranker, knobs):
    together = scores(make_llm(reranker[0], threads=2, **knobs), use_activation=False)
    llm = make_llm(reranker[0], threads=1, **knobs)
    assert together.equal(torch.cat([scores(llm, documents=each, use_activation=False) for each in DOCUMENTS]))
    assert_close(together, reranker[1], 0.25)


def test_a_last_mlp_that_runs_only_on_the_pooled_tokens_changes_no_bit(make_llm, reranker):
    """With room for adapters, it runs on every token."""
    assert scores(make_llm(reranker[0])).equal(scores(make_llm(reranker[0], enable_lora=True)))


def test_a_decoders_head_reads_the_last_token_that_is_not_padding(make_llm, tmp_path):
    model = save_classifier(tmp_path, "qwen3", num_labels=2, pad_token_id=7)
    prompts = [[*random_prompt(9), 7, 7], [5, 7, 9], [7, 7]]
    expected = torch.cat([model(torch.tensor([each])).logits for each in prompts])
    assert_close(probs(make_llm(tmp_path), prompts, use_activation=False), expected.detach())


def test_a_decoder_finds_the_query_in_its_cache(make_llm, tmp_path):
    save_classifier(tmp_path, "qwen3")
    llm, query = make_llm(tmp_path), "a long question, " * 6
    first, again = (llm.score(query, document, use_tqdm=False)[0] for document in (DOCUMENTS[0], DOCUMENTS[0]))
    assert first.num_cached_tokens == 0 and again.num_cached_tokens >= 48 and again.outputs == first.outputs


@pytest.mark.parametrize(
    ("config", "activation"),
    [
        ({"num_labels": 1}, "sigmoid"),
        ({}, "softmax"),
        ({"problem_type": "multi_label_classification"}, "sigmoid"),
        ({"num_labels": 1, "problem_type": "regression"}, "none"),
        ({"num_labels": 1, "sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, "none"),
        ({"problem_type": "regression", "sentence_transformers": {"activation_fn": "torch.nn.Sigmoid"}}, "sigmoid"),
    ],
)
def test_the_activation_is_the_declared_one_or_else_suits_the_problem(config, activation):
    spec = families.read({"model_type": "bert", "architectures": ["BertForSequenceClassification"]} | config)
    assert spec.classifier.activation == activation


def test_a_saved_cross_encoder_keeps_its_activation_prompt_and_length(make_llm, reranker, tmp_path):
    from sentence_transformers import CrossEncoder

    prompts = {"prompts": {"query": "Question: "}, "default_prompt_name": "query"}
    model = CrossEncoder(str(reranker[0]), device="cpu", max_length=40, activation_fn=torch.nn.Identity(), **prompts)
    model.save(str(tmp_path / "saved"), create_model_card=False)
    with pytest.warns(UserWarning, match="default prompt 'Question: '"):
        llm = make_llm(tmp_path / "saved")
    assert llm.info.max_model_len == 40
    assert_close(scores(llm, truncate_prompt_tokens=-1), model.predict(PAIRS))


@pytest.mark.parametrize(("is_tied", "false_token_id"), [(True, 40), (False, None)])
def test_a_language_model_that_its_library_saved_as_a_reranker_gives_its_scores(
    make_llm, tmp_path, is_tied, false_token_id
):
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

    save_family(tmp_path / "source", "qwen3", tie_word_embeddings=is_tied)
    frame_pairs(tmp_path / "source", "qwen3", PAIR_TEMPLATE)
    transformer = Transformer(str(tmp_path / "source"), transformer_task="text-generation")
    model = CrossEncoder(modules=[transformer, LogitScore(50, false_token_id)], device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    llm = make_llm(tmp_path / "saved")
    assert_close(scores(llm), model.predict(PAIRS))
    assert_close(scores(llm, use_activation=False), model.predict(PAIRS, activation_fn=torch.nn.Identity()))


@pytest.mark.parametrize("knobs", [{}, slow({"tensor": 2, "pipeline": 2})], ids=str)
@pytest.mark.usefixtures("forked_engines")
def test_an_override_makes_a_reranker_of_a_language_models_logits(tmp_path, knobs):
    model = save_family(tmp_path, "qwen3", tie_word_embeddings=False)
    overrides = {"classifier_from_token": ["n", "y"]}
    llm = LLM(tmp_path, cache_memory="4MiB", overrides=overrides, chat_template=PAIR_TEMPLATE, **knobs)
    no, yes = llm.get_tokenizer().convert_tokens_to_ids(["n", "y"])
    (output,) = llm.score(QUERY, DOCUMENTS[0], use_tqdm=False)
    logits = model(torch.tensor([output.prompt_token_ids])).logits[0, -1].detach()
    assert_close(torch.tensor(output.outputs.score), logits[[no, yes]].softmax(0)[1])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"classifier_from_token": ["no such token"]}, "'no such token', which is not in its vocabulary"),
        ({"classifier_from_token": [10**6]}, "1000000, which is not in its vocabulary"),
        ({"classifier_from_token": ["a", "b", "c"]}, "one token or two"),
        ({"classifier_from_token": [False, True]}, "one token or two"),  # as YAML 1.1 reads [no, yes]
        ({"classifier_from_token": ["a", "b"], "method": "no_post_processing"}, "method=.* not supported"),
    ],
)
def test_tokens_that_give_no_score_are_refused(make_llm, overrides, message):
    with pytest.raises(ConfigError, match=message):
        make_llm(overrides=overrides)


def test_random_weights_have_a_head_too(make_llm):
    config = {"model_type": "xlm-roberta", "architectures": ["XLMRobertaForSequenceClassification"], "vocab_size": 300}
    config |= {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1, "id2label": {0: "no", 1: "yes"}}
    llm = make_llm("none", load_format="dummy", config=config, quantization="int8")
    first, second = probs(llm, [[5, 6], [7]])
    assert llm.info.labels == ("no", "yes") and first.sum() == pytest.approx(1) and not first.equal(second)


def test_the_plan_counts_the_head(tmp_path):
    model = save_classifier(tmp_path, "qwen3", num_labels=5)
    expected = sum(each.numel() for each in model.parameters())
    assert families.read(json.loads((tmp_path / "config.json").read_text())).parameters == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"id2label": {"0": "a", "1": "b"}}, r"model\.dense\.1\.weight has shape \(1, 96\)"),
        ({"sbert_ce_default_activation_function": "my.module.Sigmoid"}, "'my.module.Sigmoid' is not supported"),
        ({"classifier_from_token": ["a", "b"]}, "classifier_from_token needs a model that generates"),
        ({"architectures": ["BertModel"]}, r"does not use: model\.classifier\.bias"),
    ],
)
def test_a_head_that_is_not_what_the_config_says_is_refused(make_llm, tmp_path, changes, message):
    save_classifier(tmp_path, "bert")
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(ConfigError, match=message):
        make_llm(tmp_path)


@pytest.mark.slow
def test_ms_marco_agrees_with_its_own_library(make_llm):
    from sentence_transformers import CrossEncoder

    query = "How many people live in Berlin?"
    documents = ["Berlin had 3,520,031 registered inhabitants.", "Ünïcode and 中文", "", "Berlin is well known. " * 200]
    expected = CrossEncoder(MS_MARCO, device="cpu").predict([(query, each) for each in documents])
    for knobs, tolerance in (({}, 1e-4), ({"dtype": "bfloat16"}, 0.15), ({"quantization": "int8"}, 0.3)):
        llm = make_llm(MS_MARCO, **knobs)
        assert_close(scores(llm, query, documents, truncate_prompt_tokens=-1), expected, tolerance)
