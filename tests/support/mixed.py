"""A batch with every kind of request, whose answers no feature may change."""

from support.models import random_prompt
from tune.engine import SamplingParams, StructuredOutputsParams

SHARED = random_prompt(50, seed=99)
PROMPTS = [[5], random_prompt(15, 1), [7, 8, 9] * 11, [*SHARED, 7], [*SHARED, 8, 9], random_prompt(100, 2)] * 2
# At a high temperature even random heads sample the target's token, since they share its noise.
# A request with few allowed tokens repeats itself, so that n-grams match.
PARAMS = [
    SamplingParams(max_tokens=30, ignore_eos=True, seed=seed, logprobs=2, **each)
    for seed, each in enumerate(
        [
            {"temperature": 0},
            {"temperature": 8, "prompt_logprobs": 1},
            {"temperature": 0, "allowed_token_ids": [7, 8, 9]},
            {"top_k": 20, "top_p": 0.9, "n": 2},
            {"temperature": 5, "repetition_penalty": 1.5, "frequency_penalty": 0.5, "bad_words": ["e", "lo"]},
            {"temperature": 3, "structured_outputs": StructuredOutputsParams(regex="([a-c]{3}[0-1] ){4}")},
        ]
        * 2
    )
]


def results(llm, prompts=PROMPTS, params=PARAMS):
    return [(each.outputs, each.prompt_logprobs) for each in llm.generate(prompts, params, use_tqdm=False)]
