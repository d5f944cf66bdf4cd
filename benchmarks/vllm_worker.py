"""Runs in vLLM's environment: reads jobs as JSON lines, and prints the seconds that each took."""

import json
import os
import sys
import time


def main() -> None:
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to stdout
    from vllm import LLM, SamplingParams

    model, dtype = sys.argv[1:]
    llm = LLM(model, dtype=dtype, max_model_len=4096, enforce_eager=True)

    def run(prompts: list[list[int]], at_once: int, output_len: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=output_len, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        for first in range(0, len(prompts), at_once):
            wave = [{"prompt_token_ids": prompt} for prompt in prompts[first : first + at_once]]
            llm.generate(wave, params, use_tqdm=False)
        return time.perf_counter() - start

    run([[5] * 256] * 4, 4, 8)
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        print(run(**json.loads(line)), file=answers, flush=True)


if __name__ == "__main__":
    main()
