"""Races our server, over HTTP with default settings, against llama.cpp and OpenVINO GenAI.

For each job, each peer's variants first run to find its fastest. That one and ours then run in
alternating rounds, on the same weights and cores. The first run sets the peers up, which takes a while.
"Stolen" is the share of the cores that a hypervisor gave to others; above a few percent, run again.
"""

import argparse
import statistics
from contextlib import ExitStack
from pathlib import Path

import psutil
import roofline
from harness import JOBS, SMOLLM2, WARM_UP, alternate, fastest, machine, note, tune_over_http, with_spread
from peers import Peers

from tune.engine.config.schema import ModelConfig
from tune.engine.models.loading import hub
from tune.kernels import host


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--bits", type=int, nargs="+", choices=[16, 8], default=[16, 8])
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--peers", nargs="+", choices=["llama.cpp", "OpenVINO"], default=["llama.cpp", "OpenVINO"])
    parser.add_argument("--rounds", type=int, default=3, help="jobs of one request get three times as many")
    parser.add_argument("--home", type=Path, default=Path.home() / ".cache/tune-race", help="where the peers live")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    model = ModelConfig(name=options.model)
    folder = hub.locate(model)
    spec = hub.model_spec(model, folder)
    peers, limits = Peers(options.home.resolve(), folder, host.usable_cores()), roofline.measure()
    print(f"{options.model} on {machine()}: {limits}.\nTokens a second, median (range).\n")
    print(f"| bits | job | tune | {' | '.join(options.peers)} | ratio to the best | share of roofline | stolen |")
    print("|---" * (6 + len(options.peers)) + "|", flush=True)
    for bits in options.bits:
        int8 = bits == 8
        with ExitStack() as stack:
            variants = {
                peer: peers.llama_cpp(int8)
                if peer == "llama.cpp"
                else stack.enter_context(peers.openvino(int8, spec.vocab_size))
                for peer in options.peers
            }
            ours = stack.enter_context(tune_over_http(options.model, *["model.quantization=int8"] * int8))
            ours(WARM_UP)
            for name in options.jobs:
                note(f"{bits} bits, {name}")
                job = JOBS[name]
                runners = {"tune": ours} | {peer: fastest(choices, job)[1] for peer, choices in variants.items()}
                psutil.cpu_times_percent()
                speeds = alternate(runners, job, options.rounds * (3 if job.requests == 1 else 1))
                stolen = getattr(psutil.cpu_times_percent(), "steal", 0)
                own, *others = map(statistics.median, speeds.values())
                share = limits.least_seconds(spec, job, int8) * own / job.tokens
                cells = " | ".join(map(with_spread, speeds.values()))
                print(
                    f"| {bits} | {name} | {cells} | {own / max(others):.2f}× | {share:.0%} | {stolen:.0f}% |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
