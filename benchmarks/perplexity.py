"""Perplexity of int8 against 16 bits, on the English of Python's own reference manual."""

import argparse
import math
from pydoc_data.topics import topics

from harness import SMOLLM2

from tune.engine import LLM, SamplingParams
from tune.engine.config.schema import ModelConfig
from tune.engine.frontend.text.tokenizer import Tokenizer
from tune.engine.models.loading import hub

WINDOW = 512


def perplexity(llm: LLM, windows: list[list[int]]) -> float:
    outputs = llm.generate(windows, SamplingParams(max_tokens=0, prompt_logprobs=0))
    logprobs = [score.logprob for output in outputs for at in output.prompt_logprobs[1:] for score in at.values()]
    return math.exp(-sum(logprobs) / len(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--windows", type=int, default=40, help=f"of {WINDOW} tokens, spread evenly over the text")
    options = parser.parse_args()
    model = ModelConfig(name=options.model)
    tokenizer = Tokenizer(model, hub.locate(model))
    ids = tokenizer.encode("\n".join(topics.values()), "text", add_special_tokens=False)
    starts = [i * (len(ids) - WINDOW) // options.windows for i in range(options.windows)]
    windows = [ids[start : start + WINDOW] for start in starts]
    unquantized, int8 = (perplexity(LLM(options.model, quantization=kind), windows) for kind in ("none", "int8"))
    print(
        f"{options.model}, {len(windows) * WINDOW} tokens: "
        f"{unquantized:.3f} at 16 bits, {int8:.3f} with int8: {int8 / unquantized - 1:+.2%}"
    )


if __name__ == "__main__":
    main()
