"""One side of same_tokens.py. It reads a JSON list of cases from stdin, and prints a line of JSON for each.

It runs in either checkout's interpreter, so it uses only the public API and that checkout's own stand-in for a GPU.
"""

import asyncio
import contextlib
import gc
import json
import os
import random
import sys
import traceback
import warnings
from pathlib import Path
from typing import Any

import tune.cli
from tune.engine import LLM, AsyncLLM, RequestOutput, SamplingParams, StructuredOutputsParams

Case = dict[str, Any]
Answers = dict[str, list[Any]]  # "tokens": a list for each answer; "values": all logprobs or embeddings, in one list

VOCAB_SIZE = 300
# The requests of a batch take these in turn. At a high temperature even random heads draft the model's token, since
# they share its noise. With few allowed tokens, n-grams repeat.
SAMPLING: list[dict[str, Any]] = [
    {"temperature": 0},
    {"temperature": 8, "prompt_logprobs": 1},
    {"temperature": 0, "allowed_token_ids": [7, 8, 9]},
    {"top_k": 20, "top_p": 0.9, "n": 2},
    {"temperature": 5, "repetition_penalty": 1.5, "frequency_penalty": 0.5, "min_p": 0.01},
    {"temperature": 3, "structured_outputs": StructuredOutputsParams(regex="([a-c]{3}[0-1] ){20}")},
]


def prompts_of(case: Case) -> list[list[int]]:
    """Every second prompt is the beginning of one sequence, so they share prefixes."""
    rng = random.Random(0)
    shared = rng.choices(range(2, VOCAB_SIZE), k=max(case["prompt_lens"]))
    return [
        shared[:length] if index % 2 else rng.choices(range(2, VOCAB_SIZE), k=length)
        for index, length in enumerate(case["prompt_lens"])
    ]


def params_of(case: Case) -> list[SamplingParams]:
    common = {"max_tokens": case["max_tokens"], "ignore_eos": True, "logprobs": 2}
    return [SamplingParams(seed=i, **common, **SAMPLING[i % len(SAMPLING)]) for i in range(len(case["prompt_lens"]))]


def answers_of(outputs: list[RequestOutput]) -> Answers:
    tokens = []
    positions = []
    for output in outputs:
        positions += (output.prompt_logprobs or [])[1:]
        for choice in output.outputs:
            tokens.append(choice.token_ids)
            positions += choice.logprobs
    return {"tokens": tokens, "values": [entry.logprob for each in positions for _, entry in sorted(each.items())]}


def generate(case: Case) -> Answers:
    llm = LLM(case["model"], **case["knobs"])
    prompts = prompts_of(case)
    names = [None, *case["knobs"].get("adapters", ())]
    adapters = [names[index % len(names)] for index in range(len(prompts))]
    outputs = llm.generate(prompts, params_of(case), use_tqdm=False, lora_request=adapters)
    if case["repeats"]:
        again = llm.generate(prompts, params_of(case), use_tqdm=False, lora_request=adapters)
        if not any(output.num_cached_tokens for output in again):
            raise RuntimeError("the repeated prompts found nothing in the prefix cache")
        outputs += again
    return answers_of(outputs)


def generate_async(case: Case) -> Answers:
    async def final_output(llm: AsyncLLM, prompt: list[int], params: SamplingParams) -> RequestOutput:
        return [output async for output in llm.generate(prompt, params)][-1]

    async def run() -> list[RequestOutput]:
        with AsyncLLM(case["model"], **case["knobs"]) as llm:
            requests = zip(prompts_of(case), params_of(case), strict=True)
            return await asyncio.gather(*(final_output(llm, prompt, params) for prompt, params in requests))

    return answers_of(asyncio.run(run()))


def embed(case: Case) -> Answers:
    texts = ["x" * length + " the quick fox" for length in case["prompt_lens"]]
    outputs = LLM(case["model"], **case["knobs"]).embed(texts, use_tqdm=False)
    return {
        "tokens": [output.prompt_token_ids for output in outputs],
        "values": [value for output in outputs for value in output.outputs.embedding],
    }


def main() -> None:
    # Triton reads its switch on import. Idle torch threads would spin on the other side's core.
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "OMP_WAIT_POLICY": "PASSIVE"}
    warnings.simplefilter("ignore")
    sys.path.append(str(Path(tune.cli.__file__).resolve().parent / "tests"))
    from support import interpreter
    from support.pretend_gpu import PretendGpu

    interpreter.speed_up()
    calls = {each.__name__: each for each in (generate, generate_async, embed)}
    gc.freeze()  # so that the collection after each case skips the imported modules
    for case in json.load(sys.stdin):
        device = PretendGpu().plugged_in() if case["on_pretend_gpu"] else contextlib.nullcontext()
        try:
            with device:
                result: dict[str, Any] = calls[case["call"]](case)
        except Exception as error:
            traceback.print_exc()
            result = {"error": f"{type(error).__name__}: {error}"}
        gc.collect()  # an LLM's worker processes end with it
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
