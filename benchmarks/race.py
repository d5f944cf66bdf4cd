"""Races our server, over HTTP with default settings, against llama.cpp, OpenVINO GenAI and vLLM.

For each job, each peer's variants first run to find its fastest. That one and ours then run in
alternating rounds, on the same weights and cores. The first run sets the peers up, which takes a while.
The roofline is measured after each round, and counts the bytes that tune really reads.
"Stolen" is the share of the cores that a hypervisor gave to others; above a few percent, run again.

At 4 bits, tune runs each of llama.cpp's files and its own int4, and its int8 runs beside them for comparison.
"""

import argparse
import statistics
from contextlib import ExitStack
from pathlib import Path

import psutil
import roofline
from harness import JOBS, SMOLLM2, WARM_UP, Job, Runner, alternate, fastest, machine, note, tune_over_http, with_spread
from peers import HOME, LLAMA_CPP_FLAGS, Peers

from tune.engine.config.model import ModelConfig
from tune.engine.models.footprint import Footprint
from tune.engine.models.loading import hub
from tune.kernels import host
from tune.tuner.recipe import files

PEERS = ["llama.cpp", "OpenVINO", "vLLM"]
OPENVINO_FORMATS = {16: "fp16", 8: "int8", 4: "int4"}
# A row of the table, by its name: the GGUF types from which llama.cpp may take its fastest.
ROWS = {
    16: {"16": ["bf16", "f16"]},
    8: {"8": ["q8_0"]},
    4: {"Q4_K_M": ["Q4_K_M"], "Q4_0": ["Q4_0"], "int4": ["Q4_K_M", "Q4_0"]},
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--bits", type=int, nargs="+", choices=ROWS, default=[16, 8])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["single", "batch", "prefill", "long"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    parser.add_argument("--isa", choices=LLAMA_CPP_FLAGS, default="auto", help="for tune, llama.cpp and the roofline")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--short-rounds", type=int, default=3, help="jobs of one request get so many times the rounds")
    parser.add_argument("--home", type=Path, default=HOME, help="where the peers live")
    return parser.parse_args()


def recipe_of(row: str, model: str, peers: Peers) -> list[str]:
    """Returns tune's model and settings for a row."""
    if row.startswith("Q"):
        return [str(peers.gguf(row))]
    return [model] if row == "16" else [model, f"model.quantization={'int8' if row == '8' else row}"]


def footprint_of(words: list[str]) -> Footprint:
    recipe = files.load(words).recipe
    return Footprint(config=recipe, spec=hub.model_spec(recipe.model, hub.locate(recipe.model)))


def variants_of_peers(
    bits: int, options: argparse.Namespace, peers: Peers, stack: ExitStack
) -> dict[str, dict[str, Runner]]:
    """Starts the peers, and returns each one's variants."""
    variants = {}
    vocab_size = footprint_of([options.model]).spec.vocab_size
    if "llama.cpp" in options.peers:
        # A quantized file is a peer of its own. The two 16-bit types are settings of one.
        groups = [[kind] for kind in ROWS[4]["int4"]] if bits == 4 else ROWS[bits].values()
        variants |= {kinds[0]: peers.llama_cpp(kinds) for kinds in groups}
    if "OpenVINO" in options.peers:
        variants["OpenVINO"] = stack.enter_context(peers.openvino(OPENVINO_FORMATS[bits], vocab_size))
    if "vLLM" in options.peers and bits == 16:
        variants["vLLM"] = stack.enter_context(peers.vllm(vocab_size))
    return {peer: choices for peer, choices in variants.items() if choices}


def share_of_roofline(
    footprint: Footprint, isa: str, job: Job, speeds: list[float], limits: list[roofline.Roofline]
) -> float:
    """Returns the median over the rounds, each against the roofline that was measured after it."""
    spec = footprint.spec
    is_integer = footprint.quantization is not None
    weight_bytes = footprint.weight_bytes / spec.parameters
    if not is_integer and footprint.dtype == "bfloat16":
        weight_bytes = roofline.bfloat16_bytes(isa)
    least_seconds = (each.least_seconds(spec, job, weight_bytes, is_integer) for each in limits)
    return statistics.median(least * speed / job.tokens for least, speed in zip(least_seconds, speeds, strict=True))


def race(bits: int, options: argparse.Namespace, peers: Peers) -> None:
    """Prints the rows for one width. All of a job's runners take turns, so a peer that two rows share runs once."""
    rows = ROWS[bits]
    recipes = {row: recipe_of(row, options.model, peers) for row in ([*rows, "8"] if bits == 4 else rows)}
    limits: list[roofline.Roofline] = []
    with ExitStack() as stack:
        variants = variants_of_peers(bits, options, peers, stack)
        ours = {
            f"tune {row}": stack.enter_context(tune_over_http(*words, f"device.isa={options.isa}"))
            for row, words in recipes.items()
        }
        for runner in ours.values():
            runner(WARM_UP)
        for name in options.jobs:
            note(f"{bits} bits, {name}")
            job = JOBS[name]
            runners = ours | {peer: fastest(choices, job)[1] for peer, choices in variants.items()}
            rounds = options.rounds * (options.short_rounds if job.requests == 1 else 1)
            limits.clear()
            psutil.cpu_times_percent()
            speeds = alternate(runners, job, rounds, lambda: limits.append(roofline.measure(options.isa)))
            stolen = getattr(psutil.cpu_times_percent(), "steal", 0)
            note("  rooflines: " + "; ".join(map(str, limits)))
            for row, kinds in rows.items():
                own = speeds[f"tune {row}"]
                others = []
                for peer in options.peers:
                    found = [speeds[each] for each in (kinds if peer == "llama.cpp" else [peer]) if each in speeds]
                    others.append(max(found, key=statistics.median, default=None))
                share = share_of_roofline(footprint_of(recipes[row]), options.isa, job, own, limits)
                cells = " | ".join(with_spread(each) if each else "" for each in (own, *others))
                best = max(map(statistics.median, filter(None, others)), default=None)
                lead = f"{statistics.median(own) / best:.2f}×" if best else ""
                print(f"| {row} | {name} | {cells} | {lead} | {share:.0%} | {stolen:.0f}% |", flush=True)
            if bits == 4:
                ratio = statistics.median(speeds["tune int4"]) / statistics.median(speeds["tune 8"])
                blanks = " |" * len(options.peers)
                print(f"| int8 | {name} | {with_spread(speeds['tune 8'])} |{blanks} int4 is {ratio:.2f}× this | | |")


def main() -> None:
    options = parse_options()
    folder = hub.locate(ModelConfig(name=options.model))
    peers = Peers(options.home.resolve(), folder, host.usable_cores(), isa=options.isa)
    print(f"{options.model} on {machine()}: {roofline.measure(options.isa)}.\nTokens a second, median (range).\n")
    print(f"| weights | job | tune | {' | '.join(options.peers)} | ratio to the best | share of roofline | stolen |")
    print("|---" * (6 + len(options.peers)) + "|", flush=True)
    for bits in options.bits:
        race(bits, options, peers)


if __name__ == "__main__":
    main()
