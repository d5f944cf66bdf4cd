"""The real SmolLM2-135M against transformers."""

from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.models import SMOLLM2, last_logits
from tune.engine import SamplingParams
from tune.kernels.cpu import _native

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a village by the sea,",
    "1, 1, 2, 3, 5, 8, 13,",
    "Translate to German: Where is the station? 🚉",
    "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n",
    "A",
    topics["execmodel"][:5500],
]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOLLM2)


@pytest.fixture(scope="module")
def float32_model():
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)


@pytest.fixture(scope="module")
def logits_of_transformers(tokenizer, float32_model):
    """Prefixes of the prompts, with the float32 and the bfloat16 logits after each."""
    bfloat16_model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16)
    prefixes, exact, rounded = [], [], []
    for prompt in PROMPTS:
        ids = tokenizer.encode(prompt)[:200]
        ends = sorted({len(ids), len(ids) // 2 + 1, len(ids) // 3 + 1})
        prefixes += [ids[:end] for end in ends]
        with torch.inference_mode():
            for model, rows in ((float32_model, exact), (bfloat16_model, rounded)):
                rows += [model(torch.tensor([ids]), logits_to_keep=torch.tensor(ends) - 1).logits[0].float()]
    return prefixes, torch.cat(exact), torch.cat(rounded)


@pytest.mark.slow
def test_64_greedy_tokens_in_float32_equal_those_of_transformers(make_llm, tokenizer, float32_model):
    llm = make_llm(SMOLLM2, dtype="float32", cache_memory="256MiB")
    outputs = llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=64, ignore_eos=True), use_tqdm=False)
    assert len(outputs[-1].prompt_token_ids) > 1000
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        ids = torch.tensor([tokenizer.encode(prompt) + output.outputs[0].token_ids[:-1]])
        with torch.inference_mode():  # if each is its choice after those before, it would have written them all
            expected = float32_model(ids, logits_to_keep=64).logits[0].argmax(1).tolist()
        assert (output.prompt_token_ids, output.outputs[0].token_ids) == (tokenizer.encode(prompt), expected)
        assert output.outputs[0].text == tokenizer.decode(expected, skip_special_tokens=True)


# The emulated level rounds activations to bfloat16 as avx512_bf16 does.
@pytest.mark.parametrize("isa", [_native.runnable_levels()[0], "emulated"])
@pytest.mark.slow
def test_bfloat16_logits_are_as_close_to_float32_as_those_of_transformers(make_llm, logits_of_transformers, isa):
    prefixes, exact, theirs = logits_of_transformers
    llm = make_llm(SMOLLM2, dtype="bfloat16", isa=isa)
    ours = torch.stack([last_logits(llm, prefix) for prefix in prefixes])
    assert (ours - exact).square().mean() <= (theirs - exact).square().mean()
    assert (ours - exact).abs().max() <= (theirs - exact).abs().max()


def test_chat_answers_and_stops_by_itself(make_llm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (output,) = make_llm(SMOLLM2).chat(question, SamplingParams(temperature=0, max_tokens=40), use_tqdm=False)
    assert "Paris" in output.outputs[0].text
    assert output.outputs[0].finish_reason == "stop"
