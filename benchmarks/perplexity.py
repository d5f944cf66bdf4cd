"""Perplexity of int8 against 16 bits, on the English of Python's own reference manual."""

import argparse
import math
from pydoc_data.topics import topics

import torch
from harness import SMOLLM2

from tune.engine.config import EngineConfig
from tune.engine.frontend.tokenizer import Tokenizer
from tune.engine.models import hub
from tune.engine.protocol import Chunk, Sampling
from tune.engine.worker.startup import start_runner

WINDOW = 512


def perplexity(config: EngineConfig, windows: list[list[int]]) -> float:
    runner, losses = start_runner(config, hub.locate(config.model), lambda _: None), []
    blocks = list(range(WINDOW // config.cache.block_size))
    for tokens in windows:
        step = [Chunk(0, 0, tokens, WINDOW, 0, blocks, Sampling())]
        runner.forward(step)
        runner.sample(step)
        losses.append(torch.nn.functional.cross_entropy(runner.logits[: WINDOW - 1], torch.tensor(tokens[1:])).item())
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--windows", type=int, default=40, help=f"of {WINDOW} tokens, spread evenly over the text")
    options = parser.parse_args()
    config = EngineConfig.of(options.model, {"max_num_seqs": WINDOW, "max_num_batched_tokens": WINDOW})
    tokenizer = Tokenizer(config.model, hub.locate(config.model))
    ids = tokenizer.encode("\n".join(topics.values()), "text", add_special_tokens=False)
    windows = [ids[i * (len(ids) - WINDOW) // options.windows :][:WINDOW] for i in range(options.windows)]
    wide, narrow = (perplexity(EngineConfig.of(config, {"quantization": kind}), windows) for kind in ("none", "int8"))
    print(
        f"{options.model}, {len(windows) * WINDOW} tokens: "
        f"{wide:.3f} at 16 bits, {narrow:.3f} with int8: {narrow / wide - 1:+.2%}"
    )


if __name__ == "__main__":
    main()
