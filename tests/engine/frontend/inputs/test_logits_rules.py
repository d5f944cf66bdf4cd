"""Biases, penalties and bans, against transformers' logits with each rule applied by hand."""

import json
import shutil
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.models import EOS, VOCAB_SIZE, random_prompt
from tune.engine import ConfigError, SamplingParams

PROMPT = random_prompt(20)


@pytest.fixture(scope="module")
def model(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False)


def run(llm, prompt=PROMPT, **params):
    params = {"temperature": 0, "max_tokens": 40, "ignore_eos": True} | params
    return llm.generate(prompt, SamplingParams(**params), use_tqdm=False)[0].outputs[0]


def processed_logits(model, output, logit_bias=None, repetition_penalty=1, frequency_penalty=0, presence_penalty=0):
    logits = model(torch.tensor([PROMPT + output])).logits[0, -1].double()
    for token, bias in (logit_bias or {}).items():
        logits[token] += bias
    for token in {*PROMPT, *output}:
        logits[token] *= 1 / repetition_penalty if logits[token] > 0 else repetition_penalty
    for token, count in Counter(output).items():
        logits[token] -= presence_penalty + frequency_penalty * count
    return logits


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(
    "rules",
    [
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.6},
        {"frequency_penalty": -0.8},
        {"presence_penalty": -1.5},
        {"logit_bias": {7: 4.5, 299: 5}},
        {
            "logit_bias": {7: 9, PROMPT[3]: 8},
            "repetition_penalty": 1.3,
            "frequency_penalty": 0.7,
            "presence_penalty": 1,
        },
    ],
    ids=str,
)
def test_greedy_tokens_follow_the_biases_and_penalties(make_llm, model, backend, rules):
    expected = []
    for _ in range(40):
        expected.append(int(processed_logits(model, expected, **rules).argmax()))
    llm = make_llm(backend=backend)
    assert run(llm, **rules).token_ids == expected != run(llm).token_ids


@pytest.mark.slow
@pytest.mark.parametrize("filters", [{}, {"top_p": 0.8}, {"min_p": 0.1}, {"top_k": 12, "top_p": 0.9, "min_p": 0.02}])
def test_samples_through_the_whole_engine_follow_the_distribution(make_llm, model, filters):
    rules, allowed = {"logit_bias": {8: -2, 12: 2}, "repetition_penalty": 1.2}, list(range(0, VOCAB_SIZE, 4))
    shares = (processed_logits(model, [], **rules)[allowed] / 1.6).softmax(0)
    ranked = sorted(zip(shares.tolist(), allowed, strict=True), reverse=True)
    ranked = [pair for pair in ranked if pair[0] >= filters.get("min_p", 0) * ranked[0][0]][: filters.get("top_k")]
    total, kept = sum(share for share, _ in ranked), {}
    for share, token in ranked:
        if sum(kept.values()) < filters.get("top_p", 1) * total:
            kept[token] = share

    settings = {"temperature": 1.6, "n": 100, "max_tokens": 1, "allowed_token_ids": allowed} | rules | filters
    outputs = make_llm().generate(
        [PROMPT] * 300, [SamplingParams(seed=i, **settings) for i in range(300)], use_tqdm=False
    )
    counts = Counter(choice.token_ids[0] for output in outputs for choice in output.outputs)
    assert counts.keys() <= kept.keys()
    expected = {token: 30_000 * share / sum(kept.values()) for token, share in kept.items()}
    rare = [token for token in kept if expected[token] < 5]
    bins = [[token] for token in kept if token not in rare]
    if rare:
        bins.append(rare)
    observed, predicted = ([sum(table[t] for t in tokens) for tokens in bins] for table in (counts, expected))
    assert len(bins) > 3 and chisquare(observed, predicted).pvalue > 1e-3


def test_min_tokens_holds_back_eos_stop_tokens_and_stop_strings(make_llm, tiny):
    llm, (x,) = make_llm(), AutoTokenizer.from_pretrained(tiny).encode("x", add_special_tokens=False)
    ended = run(llm, logit_bias={EOS: 100, 9: 90}, stop_token_ids=[9], ignore_eos=False, min_tokens=5).token_ids
    assert ended[5:] == [EOS] and not {EOS, 9} & set(ended[:5])
    stopped = run(llm, logit_bias={x: 100}, stop=["x", "xxy"], min_tokens=3)
    assert (stopped.text, len(stopped.token_ids), stopped.finish_reason) == ("xxx", 4, "stop")


def test_a_bad_word_is_banned_at_its_last_token(make_llm, tiny):
    llm, (x, z) = make_llm(), AutoTokenizer.from_pretrained(tiny).convert_tokens_to_ids(["x", "Z"])
    liking = {"logit_bias": {x: 100, z: 50}, "max_tokens": 6}
    assert run(llm, **liking).text == "xxxxxx"
    assert run(llm, bad_words=["xxx"], **liking).text == "xxZxxZ"
    assert run(llm, bad_words=["x"], **liking).text == "ZZZZZZ"


def test_rules_that_allow_nothing_end_only_their_own_request(make_llm):
    llm = make_llm()
    stuck = SamplingParams(allowed_token_ids=[EOS], min_tokens=2, n=2)
    with pytest.warns(UserWarning, match="prompt 0 ended early"):
        failed, fine = llm.generate([PROMPT] * 2, [stuck, SamplingParams(temperature=0, max_tokens=5)], use_tqdm=False)
    assert [choice.finish_reason for choice in failed.outputs] == ["error"] * 2
    assert "allowed_token_ids" in failed.error
    assert fine.outputs[0].token_ids == run(llm, max_tokens=5).token_ids


def test_n_choices_differ_repeat_and_compute_their_prompt_once(make_llm):
    llm, computed = make_llm(), []
    forward = llm.core._executor.forward
    llm.core._executor.forward = lambda step, overlap: (computed.extend(step.chunks), forward(step, overlap))
    params = SamplingParams(n=4, seed=5, max_tokens=3, ignore_eos=True)
    (output,) = llm.generate(random_prompt(161), params, use_tqdm=False)
    assert sum(len(chunk.token_ids) for chunk in computed) == 160 + 4 * 3
    assert len({tuple(choice.token_ids) for choice in output.outputs}) == 4
    assert make_llm(prefix_caching=False).generate(random_prompt(161), params)[0].outputs == output.outputs
    assert llm.generate(random_prompt(161), params.changed(n=1))[0].outputs == output.outputs[:1]


def test_defaults_come_from_the_generation_config(make_llm, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    declared = {"temperature": 0.7, "top_k": 30, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.4}
    (folder / "generation_config.json").write_text(json.dumps(declared | {"max_new_tokens": 33}))
    plain, configured = make_llm(), make_llm(folder)
    expected = run(plain, seed=1, max_tokens=33, **declared)
    assert run(configured, seed=1, temperature=None, max_tokens=None) == expected
    assert run(configured, repetition_penalty=1) == run(plain)
    (folder / "generation_config.json").write_text('{"top_p": 7}')
    with pytest.raises(ConfigError, match=r"generation_config\.json.*top_p"):
        make_llm(folder)


def test_truncation_keeps_the_end_of_the_prompt(make_llm):
    llm, prompt = make_llm(), random_prompt(2000)
    for keep, length in [(10, 10), (-1, 1024 - 16)]:
        (output,) = llm.generate(prompt, SamplingParams(truncate_prompt_tokens=keep), use_tqdm=False)
        assert output.prompt_token_ids == prompt[-length:]
