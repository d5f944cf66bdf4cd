"""Races our server, over HTTP with default settings, against llama.cpp and OpenVINO GenAI.

For each job, each peer's variants first run to find its fastest. That one and ours then run in
alternating rounds, on the same weights and cores. The first run sets the peers up, which takes a while.
"Stolen" is the share of the cores that a hypervisor gave to others; above a few percent, run again.

At 4 bits, tune runs each of llama.cpp's files and its own int4, and its int8 runs beside them for comparison.
"""

import argparse
import statistics
from contextlib import ExitStack
from pathlib import Path

import psutil
import roofline
from harness import JOBS, SMOLLM2, WARM_UP, Runner, alternate, fastest, machine, note, tune_over_http, with_spread
from peers import HOME, Peers

from tune.engine.config.model import ModelConfig
from tune.engine.models.footprint import Footprint
from tune.engine.models.loading import hub
from tune.kernels import host
from tune.tuner.recipe import files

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
    parser.add_argument("--peers", nargs="+", choices=["llama.cpp", "OpenVINO"], default=["llama.cpp", "OpenVINO"])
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


def race(bits: int, options: argparse.Namespace, peers: Peers, limits: roofline.Roofline) -> None:
    """Prints the rows for one width. All of a job's runners take turns, so a peer that two rows share runs once."""
    rows = ROWS[bits]
    recipes = {row: recipe_of(row, options.model, peers) for row in ([*rows, "8"] if bits == 4 else rows)}
    footprints = {row: footprint_of(words) for row, words in recipes.items()}
    with ExitStack() as stack:
        variants: dict[str, dict[str, Runner]] = {}
        if "llama.cpp" in options.peers:
            # A quantized file is a peer of its own. The two 16-bit types are settings of one.
            groups = [[kind] for kind in rows["int4"]] if bits == 4 else rows.values()
            variants |= {kinds[0]: peers.llama_cpp(kinds) for kinds in groups}
        if "OpenVINO" in options.peers:
            vocab_size = footprint_of([options.model]).spec.vocab_size
            variants["OpenVINO"] = stack.enter_context(peers.openvino(OPENVINO_FORMATS[bits], vocab_size))
        ours = {f"tune {row}": stack.enter_context(tune_over_http(*words)) for row, words in recipes.items()}
        for runner in ours.values():
            runner(WARM_UP)
        for name in options.jobs:
            note(f"{bits} bits, {name}")
            job = JOBS[name]
            runners = ours | {peer: fastest(choices, job)[1] for peer, choices in variants.items()}
            psutil.cpu_times_percent()
            speeds = alternate(runners, job, options.rounds * (options.short_rounds if job.requests == 1 else 1))
            stolen = getattr(psutil.cpu_times_percent(), "steal", 0)
            for row, kinds in rows.items():
                own = statistics.median(speeds[f"tune {row}"])
                candidates = {"llama.cpp": [speeds[kind] for kind in kinds if kind in speeds]}
                candidates["OpenVINO"] = [speeds.get("OpenVINO")]
                others = [max(candidates[peer], key=statistics.median) for peer in options.peers]
                share = limits.least_seconds(footprints[row].spec, job, footprints[row].weight_bytes) * own / job.tokens
                cells = " | ".join(map(with_spread, [speeds[f"tune {row}"], *others]))
                ratio = own / max(map(statistics.median, others))
                print(f"| {row} | {name} | {cells} | {ratio:.2f}× | {share:.0%} | {stolen:.0f}% |", flush=True)
            if bits == 4:
                ratio = statistics.median(speeds["tune int4"]) / statistics.median(speeds["tune 8"])
                blanks = " |" * len(options.peers)
                print(f"| int8 | {name} | {with_spread(speeds['tune 8'])} |{blanks} int4 is {ratio:.2f}× this | | |")


def main() -> None:
    options = parse_options()
    peers = Peers(options.home.resolve(), hub.locate(ModelConfig(name=options.model)), host.usable_cores())
    limits = roofline.measure()
    print(f"{options.model} on {machine()}: {limits}.\nTokens a second, median (range).\n")
    print(f"| weights | job | tune | {' | '.join(options.peers)} | ratio to the best | share of roofline | stolen |")
    print("|---" * (6 + len(options.peers)) + "|", flush=True)
    for bits in options.bits:
        race(bits, options, peers, limits)


if __name__ == "__main__":
    main()
