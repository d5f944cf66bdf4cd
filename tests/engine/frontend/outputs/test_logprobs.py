"""Log-probabilities and beam search against transformers in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.models import EOS, random_prompt
from tune.engine import BeamSearchParams, RequestError, SamplingParams


@pytest.fixture(scope="module")
def model(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False)


@pytest.mark.parametrize("knobs", [{}, {"backend": "reference"}, {"enforce_eager": True, "max_num_batched_tokens": 37}])
def test_logprobs_are_the_models_own_whatever_the_rules_and_the_temperature(make_llm, model, knobs):
    prompts = [random_prompt(150), random_prompt(1), random_prompt(30, seed=1)]
    each = [
        SamplingParams(seed=1, temperature=1.5, logprobs=top, prompt_logprobs=top, **rules)
        for top, rules in [(3, {"logit_bias": {5: 8}, "repetition_penalty": 2}), (0, {}), (20, {"top_k": 2})]
    ]
    for output, params in zip(make_llm(**knobs).generate(prompts, each, use_tqdm=False), each, strict=True):
        (choice,) = output.outputs
        tokens = output.prompt_token_ids + choice.token_ids
        rows = model(torch.tensor([tokens])).logits[0, :-1].log_softmax(1)
        assert output.prompt_logprobs[0] is None
        for token, row, got in zip(tokens[1:], rows, output.prompt_logprobs[1:] + choice.logprobs, strict=True):
            # By their values, since two tokens within rounding of each other may come in either order.
            expected = list(dict.fromkeys([token, *row.topk(params.logprobs).indices.tolist()]))
            assert next(iter(got)) == token
            assert row[list(got)].tolist() == pytest.approx(row[expected].tolist(), abs=1e-5)
            for listed, entry in got.items():
                assert entry.logprob == pytest.approx(row[listed].item(), abs=1e-4)
                assert (row > row[listed] + 1e-4).sum() < entry.rank <= (row > row[listed] - 1e-4).sum()
        own = [at[token].logprob for token, at in zip(choice.token_ids, choice.logprobs, strict=True)]
        assert choice.cumulative_logprob == pytest.approx(sum(own))


def test_a_cached_prompt_gets_all_its_logprobs_and_the_same_ones(make_llm):
    llm, prompt, params = make_llm(), random_prompt(100), SamplingParams(max_tokens=0, prompt_logprobs=2, n=2)
    uncached, cached = (llm.generate(prompt, params, use_tqdm=False)[0] for _ in range(2))
    assert llm.generate(prompt, SamplingParams(), use_tqdm=False)[0].num_cached_tokens == 96
    assert len(cached.prompt_logprobs) == 100 and cached.prompt_logprobs == uncached.prompt_logprobs
    assert [(choice.token_ids, choice.finish_reason) for choice in cached.outputs] == [([], "length")] * 2


def test_a_prompt_that_fills_the_context_can_be_scored(make_llm):
    (output,) = make_llm().generate(random_prompt(1024), SamplingParams(max_tokens=0, echo=True, logprobs=0))
    assert len(output.prompt_logprobs) == 1024


STOPS = [EOS, *range(100, 115)]


def beam_lengths_as_in_transformers(llm, model, width, max_tokens, length_penalty):
    """Checks the beams of a few prompts, and returns their lengths."""
    lengths = []
    for seed in range(4):
        prompt = random_prompt(20, seed)
        expected = model.generate(
            torch.tensor([prompt]),
            num_beams=width,
            num_return_sequences=width,
            return_dict_in_generate=True,
            output_scores=True,
            max_new_tokens=max_tokens,
            length_penalty=length_penalty,
            eos_token_id=STOPS,
        )
        params = {"max_tokens": max_tokens, "length_penalty": length_penalty, "stop_token_ids": STOPS}
        (output,) = llm.generate(prompt, SamplingParams(use_beam_search=True, n=width, **params), use_tqdm=False)
        assert len(output.outputs) == width
        for index, beam in enumerate(output.outputs):
            length = int((expected.beam_indices[index] >= 0).sum())  # without transformers' padding
            score = expected.sequences_scores[index].item()
            assert beam.token_ids == expected.sequences[index, 20 : 20 + length].tolist()
            assert beam.cumulative_logprob / length**length_penalty == pytest.approx(score, abs=1e-3)
            assert beam.finish_reason == ("stop" if beam.token_ids[-1] in STOPS else "length")
            lengths.append(length)
    return lengths


@pytest.mark.parametrize(("width", "max_tokens"), [(3, 25), (6, 12)])
def test_beam_search_equals_transformers_for_each_length_penalty(make_llm, model, width, max_tokens):
    llm = make_llm()
    none, linear, square = (beam_lengths_as_in_transformers(llm, model, width, max_tokens, each) for each in (0, 1, 2))
    # The comparison says something about the penalty only if beams end at different lengths, and it decides which win.
    assert len(set(none)) > 1 and len(set(linear)) > 1
    assert sum(none) < sum(linear) < sum(square)


@pytest.mark.parametrize("length_penalty", [0, 1, 2])
def test_beam_search_for_one_token_equals_transformers(make_llm, model, length_penalty):
    assert beam_lengths_as_in_transformers(make_llm(), model, 2, 1, length_penalty) == [1] * 8


def test_llm_beam_search_returns_whole_sequences_best_first(make_llm):
    llm = make_llm()
    (found,) = llm.beam_search([{"prompt": "hello"}], BeamSearchParams(beam_width=3, max_tokens=8, ignore_eos=True))
    (plain,) = llm.generate("hello", SamplingParams(use_beam_search=True, n=3, max_tokens=8, ignore_eos=True))
    assert [beam.tokens for beam in found.sequences] == [plain.prompt_token_ids + c.token_ids for c in plain.outputs]
    assert [beam.text for beam in found.sequences] == ["hello" + choice.text for choice in plain.outputs]
    assert found.sequences[0].cum_logprob > found.sequences[1].cum_logprob > found.sequences[2].cum_logprob
    with pytest.raises(RequestError, match="presence_penalty: cannot be combined with beam search"):
        SamplingParams(use_beam_search=True, presence_penalty=1)
