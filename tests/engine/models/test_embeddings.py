"""Embeddings against transformers and sentence-transformers."""

import json

import pytest
import torch
import transformers

from support.families import save_family
from support.marks import slow
from support.models import edit_json, random_prompt
from support.pretend_gpu import faithful_interpreter
from tune.engine import LLM, ConfigError, PoolingParams, RequestError, SamplingParams
from tune.engine.kv_cache.groups import CacheGroups
from tune.engine.protocol import NewRequest

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PROMPTS = [random_prompt(length, length) for length in (300, 1, 17, 150, 64)]
pytestmark = pytest.mark.filterwarnings("ignore:.* workers with", "ignore::RuntimeWarning", "ignore:Texts are limited")


def embed(llm, prompts, **options):
    return torch.tensor([each.outputs.embedding for each in llm.embed(prompts, use_tqdm=False, **options)])


def states(model, prompt):
    return model.base_model(torch.tensor([prompt])).last_hidden_state[0].detach()


def declare(folder, *kinds, **pooling):
    modules = [{"path": f"{i}_{kind}", "type": f"sentence_transformers.models.{kind}"} for i, kind in enumerate(kinds)]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, save_family(folder, "bert")


def means(model, prompts):
    return torch.nn.functional.normalize(torch.stack([states(model, each).mean(0) for each in prompts]))


@pytest.mark.parametrize("knobs", [{}, {"backend": "reference"}, {"tensor": 2, "pipeline": 2}], ids=str)
@pytest.mark.usefixtures("forked_engines")
def test_an_encoder_matches_transformers(bert, knobs):
    llm = LLM(bert[0], max_num_batched_tokens=310, long_prefill_token_threshold=8, cache_memory="4MiB", **knobs)
    torch.testing.assert_close(embed(llm, PROMPTS), means(bert[1], PROMPTS), atol=2e-5, rtol=0)


@pytest.mark.slow
def test_an_encoder_matches_on_triton(make_llm, bert):
    prompts = PROMPTS[1:3] + PROMPTS[4:]
    with faithful_interpreter():
        got = embed(make_llm(bert[0], backend="triton", max_num_batched_tokens=100), prompts)
    torch.testing.assert_close(got, means(bert[1], prompts), atol=2e-5, rtol=0)


@pytest.mark.parametrize("knobs", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_an_embedding_is_the_same_in_any_batch(make_llm, bert, knobs):
    llm = make_llm(bert[0], **knobs)
    together = embed(llm, PROMPTS)
    assert together.equal(torch.cat([embed(llm, [each]) for each in PROMPTS]))
    assert (together * means(bert[1], PROMPTS)).sum(1).min() > 0.99


def test_an_encoder_takes_texts_whole_and_uncached_even_under_a_lowered_budget(make_llm, bert):
    core = make_llm(bert[0]).core
    core.scheduler.set_limits(core.scheduler.limits.model_copy(update={"max_num_batched_tokens": 100}))
    for index, prompt in enumerate([*PROMPTS, PROMPTS[0]]):
        core.handle(NewRequest(str(index), prompt, 0, embeds=True))
    steps = []
    while core.has_work:
        assert [new.num_cached_tokens for new in core.step()] == [0] * len(core.launched)
        steps.append([len(chunk.token_ids) for _, chunk in core.launched])
    assert steps == [[300], [1, 17], [150], [64], [300]]


@pytest.mark.parametrize("mode", ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"])
def test_a_decoder_pools_as_declared_through_chunks_hits_and_preemption(make_llm, tmp_path, mode):
    from sentence_transformers.sentence_transformer.modules import Pooling

    model = save_family(tmp_path, "mistral", transformers.AutoModel)
    declare(tmp_path, "Transformer", "Pooling", pooling_mode=mode)
    pool = Pooling(96, mode)
    each = (
        {"token_embeddings": states(model, one)[None], "attention_mask": torch.ones(1, len(one))} for one in PROMPTS
    )
    expected = torch.cat([pool(features)["sentence_embedding"] for features in each])
    llm = make_llm(tmp_path)
    whole = embed(llm, PROMPTS)
    torch.testing.assert_close(whole, expected, atol=2e-3, rtol=0)
    assert embed(llm, PROMPTS).equal(whole)
    assert llm.embed(PROMPTS[0], use_tqdm=False)[0].num_cached_tokens == (288 if mode == "lasttoken" else 0)
    preempting = make_llm(tmp_path, cache_memory="150KiB", max_num_batched_tokens=23, long_prefill_token_threshold=7)
    assert embed(preempting, PROMPTS).equal(whole)


def test_a_model_that_generates_also_embeds_by_its_last_token(make_llm, tmp_path):
    model = save_family(tmp_path, "qwen3")
    expected = torch.nn.functional.normalize(states(model, PROMPTS[2])[-1:, :20])
    got = embed(make_llm(tmp_path), [PROMPTS[2]], pooling_params=PoolingParams(dimensions=20))
    torch.testing.assert_close(got, expected, atol=2e-5, rtol=0)


def test_a_bidirectional_decoder_without_a_head_is_an_encoder(make_llm, tmp_path):
    model = save_family(tmp_path, "qwen3", transformers.AutoModel, is_causal=False, tie_word_embeddings=False)
    torch.testing.assert_close(embed(make_llm(tmp_path), PROMPTS), means(model, PROMPTS), atol=2e-5, rtol=0)
    edit_json(tmp_path / "config.json", is_causal=None, architectures=["Qwen3ForCausalLM"])
    declare(tmp_path, "Transformer", "Pooling", pooling_mode_lasttoken=True)
    info = make_llm(tmp_path).info
    assert not info.generates and info.groups == CacheGroups()


def test_what_an_encoder_cannot_do_is_refused(make_llm, bert, tmp_path):
    llm = make_llm(bert[0], max_num_batched_tokens=200)
    for ask, message in (
        (lambda: llm.generate([5], SamplingParams()), "only embeds"),
        (lambda: llm.embed(PROMPTS), "300 tokens are more than the 200"),
        (lambda: llm.embed([[]]), "is empty"),
        (lambda: llm.embed({"prompt_embeds": [0.5]}), "prompt_embeds"),
        (lambda: llm.embed([5], pooling_params=PoolingParams(dimensions=97)), "only 96"),
    ):
        with pytest.raises(RequestError, match=message):
            ask()
    for knobs, message in (
        ({"max_model_len": 300, "max_num_batched_tokens": 200}, "in one step"),
        ({"speculative_config": {"method": "ngram"}}, "only embeds"),
    ):
        with pytest.raises(ConfigError, match=message):
            make_llm(bert[0], **knobs)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    declare(tmp_path, "Transformer", "Pooling", "LayerNorm")
    with pytest.raises(ConfigError, match="LayerNorm; supported"):
        make_llm(tmp_path)


@pytest.mark.parametrize(
    ("family", "kind", "changes"),
    [
        ("bert", None, {}),
        ("roberta", transformers.AutoModelForMaskedLM, {}),
        ("xlm-roberta", None, {"pad_token_id": 0, "max_position_embeddings": 301}),
    ],
)
def test_each_tokens_state_matches_transformers(make_llm, tmp_path, family, kind, changes):
    model = save_family(tmp_path, family, kind, **changes)
    llm = make_llm(tmp_path)
    assert llm.info.max_model_len == (300 if changes else 512)
    for use_activation in (False, None):
        params = PoolingParams(use_activation=use_activation)
        outputs = llm.encode(PROMPTS, pooling_task="token_embed", pooling_params=params, use_tqdm=False)
        expected = torch.cat([states(model, prompt) for prompt in PROMPTS])
        expected = expected if use_activation is False else torch.nn.functional.normalize(expected)
        got = torch.cat([torch.from_numpy(each.outputs.data) for each in outputs])
        torch.testing.assert_close(got, expected, atol=2e-4, rtol=0)


def test_either_side_of_a_text_is_cut_and_its_special_tokens_stay(make_llm, bert):
    llm = make_llm(bert[0])
    for side, kept in ((None, "<s>123"), ("right", "<s>123"), ("left", "<s>789")):
        params = PoolingParams(truncate_prompt_tokens=4, truncation_side=side)
        (output,) = llm.embed("123456789", pooling_params=params, use_tqdm=False)
        assert llm.get_tokenizer().decode(output.prompt_token_ids) == kept


def save_with_dense(folder, source, *activations, **options):
    """Returns sentence-transformers' model, which has a Dense module for each activation."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(0)
    sizes = [96, *range(40, 40 + len(activations))]
    dense = [
        modules.Dense(sizes[i], sizes[i + 1], bias=not i % 2, activation_function=getattr(torch.nn, name)())
        for i, name in enumerate(activations)
    ]
    transformer = modules.Transformer(str(source), processor_kwargs={"pad_token": "</s>", "chat_template": None})
    chain = [transformer, modules.Pooling(96, "cls"), *dense, modules.Normalize()]
    model = SentenceTransformer(modules=chain, device="cpu")
    model.save(str(folder), create_model_card=False, **options)
    return model


@pytest.mark.parametrize(
    ("activations", "is_safetensors", "knobs"),
    [
        (["Tanh"], True, {}),
        (["ReLU", "GELU", "SiLU", "Identity"], False, {}),
        slow(["Tanh", "Identity"], True, {"tensor": 2, "pipeline": 2}),
    ],
)
@pytest.mark.usefixtures("forked_engines")
def test_dense_modules_match_their_own_library(bert, tmp_path, activations, is_safetensors, knobs):
    texts = ["hello world", "the quick brown fox jumps"]
    model = save_with_dense(tmp_path, bert[0], *activations, safe_serialization=is_safetensors)
    expected = model.encode(texts, convert_to_tensor=True)
    llm = LLM(tmp_path, cache_memory="4MiB", **knobs)
    assert llm.info.width == expected.shape[1]
    torch.testing.assert_close(embed(llm, texts), expected, atol=2e-5, rtol=0)


def test_a_dense_module_that_cannot_run_is_refused(make_llm, bert, tmp_path):
    save_with_dense(tmp_path, bert[0], "Tanh")
    config = tmp_path / "2_Dense/config.json"
    saved = config.read_text()
    for changes, message in (
        ({"use_residual": True}, "2_Dense has use_residual=True"),
        ({"in_features": 95}, "in_features must be 96"),
        ({"activation_function": "torch.nn.Softplus"}, "Softplus' is not supported"),
        ({"bias": False}, r"does not use: model\.dense\.0\.bias"),
    ):
        edit_json(config, **changes)
        with pytest.raises(ConfigError, match=message):
            make_llm(tmp_path)
        config.write_text(saved)
    (tmp_path / "2_Dense/model.safetensors").unlink()
    with pytest.raises(ConfigError, match=r"lacks 2_Dense/model\.safetensors"):
        make_llm(tmp_path)
    (tmp_path / "modules.json").write_text((tmp_path / "modules.json").read_text().replace("2_Dense", "../2_Dense"))
    with pytest.raises(ConfigError, match="no file in it"):
        make_llm(tmp_path)


def test_minilm_agrees_with_its_own_library(make_llm):
    from sentence_transformers import SentenceTransformer

    texts = ["A man is eating food.", "Ünïcode and 中文, too", "", "Word after word. " * 100]
    expected = SentenceTransformer(MINILM, device="cpu").encode(texts, convert_to_tensor=True)
    for knobs, least in (({}, 0.99999), ({"dtype": "bfloat16"}, 0.999), ({"quantization": "int8"}, 0.99)):
        got = embed(make_llm(MINILM, **knobs), texts, truncate_prompt_tokens=256)
        assert (got * expected).sum(1).min() >= least, knobs


def test_the_declared_length_is_the_context_unless_the_recipe_sets_one(make_llm):
    assert make_llm(MINILM, max_model_len=512).info.max_model_len == 512
    with pytest.raises(RequestError, match="482 tokens are more than the 256 that fit"):
        make_llm(MINILM).embed("word " * 480, use_tqdm=False)


@pytest.fixture
def saved_with_a_prompt(tmp_path):
    from sentence_transformers import SentenceTransformer

    prompts = {"prompts": {"query": "Question: "}, "default_prompt_name": "query"}
    model = SentenceTransformer(MINILM, device="cpu", truncate_dim=100, **prompts)
    model.max_seq_length = 20
    model.save(str(tmp_path / "saved"), create_model_card=False)
    return tmp_path / "saved", model


def test_a_default_prompt_is_applied_and_named_and_can_be_turned_off(make_llm, saved_with_a_prompt):
    (folder, model), texts = saved_with_a_prompt, ["A man is eating.", "Word after word. " * 300]
    with pytest.warns(UserWarning, match=r"default prompt 'Question: '.*model\.default_prompt=false"):
        llm = make_llm(folder)
    for each, prompt in ((llm, None), (make_llm(folder, default_prompt=False), "")):
        expected = model.encode(texts, prompt=prompt, convert_to_tensor=True)
        torch.testing.assert_close(embed(each, texts, truncate_prompt_tokens=-1), expected, atol=1e-5, rtol=0)


def test_a_default_prompt_that_is_not_pooled_is_refused_with_the_remedy(make_llm, saved_with_a_prompt):
    edit_json(saved_with_a_prompt[0] / "1_Pooling/config.json", include_prompt=False)
    with pytest.raises(ConfigError, match=r"include_prompt.*model\.default_prompt=false"):
        make_llm(saved_with_a_prompt[0])
