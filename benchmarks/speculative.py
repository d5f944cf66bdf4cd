"""Speculative decoding against plain decode, on real text, in this process.

The engines take turns step by step, so a slow moment of the machine falls on all. Their tokens must be equal.
"""

import argparse
import json
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
import yaml
from harness import SMOLLM2, machine

from tune.engine import LLM, SamplingParams
from tune.engine.protocol import EngineLoad

PROMPTS = yaml.safe_load(Path(__file__).with_name("speculative_prompts.yaml").read_text())
TRAINING = [
    form.format(topic) for each in PROMPTS.pop("training") for form in each["forms"] for topic in each["topics"]
]
GREEDY = SamplingParams(temperature=0, max_tokens=96)
# Near-random sampling among a few odd tokens: an n-gram always finds a match, and neither it nor a model guesses well.
HOPELESS = SamplingParams(temperature=100, seed=0, max_tokens=64, allowed_token_ids=list(range(40_000, 40_010)))
# Batches of prompts, and how to answer them.
SETS = {name: ([[prompt] for prompt in prompts], GREEDY) for name, prompts in PROMPTS.items()}
SETS["failing"] = (SETS["chat"][0], HOPELESS)
SETS["crowd"] = ([TRAINING[:: len(TRAINING) // 32][:32]], GREEDY.changed(max_tokens=48, ignore_eos=True))


@dataclass
class Tally:
    before: EngineLoad
    seconds: float = 0.0
    prefill_s: float = 0.0  # until every request of a batch has its first token
    tokens: list[dict[int, list[int]]] = field(default_factory=list)  # for each batch, by request

    @property
    def count(self) -> int:
        return sum(len(answer) for batch in self.tokens for answer in batch.values())


def race(engines: dict[str, LLM], batches: list[list[str]], params: SamplingParams) -> dict[str, Tally]:
    tallies = {name: Tally(llm.core.scheduler.load) for name, llm in engines.items()}
    for batch in batches:
        for name, llm in engines.items():
            tallies[name].tokens.append({})
            for index, text in enumerate(batch):
                request = llm._input_processor.prepare(
                    {"messages": [{"role": "user", "content": text}]}, params
                ).input.request
                request.request_id = str(index)
                llm.core.handle(request)
        while busy := [name for name, llm in engines.items() if llm.core.has_work]:
            tally = tallies[name := min(busy, key=lambda each: (tallies[each].count, tallies[each].seconds))]
            start, outputs = time.perf_counter(), engines[name].core.step()
            tally.seconds += (seconds := time.perf_counter() - start)
            tally.prefill_s += seconds * (len(tally.tokens[-1]) < len(batch))
            for new in outputs:
                tally.tokens[-1].setdefault(int(new.request_id), []).extend(new.token_ids)
    return tallies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--methods", nargs="+", default=["ngram", f"draft={SMOLLM2}"], metavar="METHOD[=MODEL]")
    parser.add_argument("--sets", nargs="+", default=list(SETS), choices=SETS)
    parser.add_argument("--tokens", type=int, default=8, help="num_speculative_tokens")
    parser.add_argument("--fixed", action="store_true", help="always draft that many")
    parser.add_argument("--write-prompts", type=Path, metavar="FILE", help="write prompts for `tune train-draft`")
    given = parser.parse_args()
    if given.write_prompts:
        chats = (json.dumps({"messages": [{"role": "user", "content": text}]}) + "\n" for text in TRAINING)
        given.write_prompts.write_text("".join(chats))
        return

    torch.set_num_threads(1)  # as in a server
    knobs = {"cache_memory": "2GiB", "max_model_len": 2048}
    engines = {"plain": LLM(given.model, **knobs)}
    for each in given.methods:
        method, _, model = each.partition("=")
        settings = {"method": method, "model": model or None, "num_speculative_tokens": given.tokens}
        engines[method] = LLM(given.model, speculative_config=settings | {"adaptive": not given.fixed}, **knobs)
    print(f"{given.model} on {machine()}, {engines['plain'].info.backend}")
    for name in given.sets:
        tallies = race(engines, *SETS[name])
        plain = tallies.pop("plain")
        print(f"{name}: {plain.count} tokens, plain decode at {plain.count / (plain.seconds - plain.prefill_s):.1f}/s")
        for method, tally in tallies.items():
            assert tally.tokens == plain.tokens, f"{method} changed an answer"
            load = engines[method].core.scheduler.load
            drafted = load.draft_tokens - tally.before.draft_tokens
            decode = (plain.seconds - plain.prefill_s) / (tally.seconds - tally.prefill_s)
            print(
                f"  {method}: {decode:.2f}× in decode, {plain.seconds / tally.seconds:.2f}× with the prompts; "
                f"{load.accepted_tokens - tally.before.accepted_tokens} of {drafted} drafts accepted",
                flush=True,
            )


if __name__ == "__main__":
    main()
