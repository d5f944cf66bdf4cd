"""This checkout's speed against that of another, such as an earlier commit, in alternating rounds."""

import argparse
import contextlib
import dataclasses
import subprocess
import sys
from collections.abc import Iterator

from harness import QUICK_JOBS, SMOLLM2, Job, Runner, compare, machine

# Runs in each checkout's interpreter, so it uses only the public API. It reads a job a line, and prints its seconds.
_ENGINE = """
import random, sys, time
from tune.engine import LLM, SamplingParams
llm = LLM(sys.argv[1], cache_memory="1GiB", quantization=sys.argv[2])
prefix = random.choices(range(1000), k=int(sys.argv[3]))
for line in sys.stdin:
    requests, _, input_len, output_len = map(int, line.split())
    prompts = [prefix + random.choices(range(1000), k=input_len) for _ in range(requests)]
    start = time.perf_counter()
    llm.generate(prompts, SamplingParams(temperature=0, max_tokens=output_len, ignore_eos=True), use_tqdm=False)
    print(time.perf_counter() - start, flush=True)
"""


@contextlib.contextmanager
def engine(python: str, given: argparse.Namespace) -> Iterator[Runner]:
    """Yields a runner for a warmed-up engine in that interpreter."""
    command = [python, "-P", "-c", _ENGINE, given.model, given.quantization, str(given.prefix)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def run(job: Job) -> float:
            print(*dataclasses.astuple(job), file=process.stdin, flush=True)
            return float(process.stdout.readline())

        run(Job(requests=1, at_once=1, input_len=8, output_len=8))
        yield run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter in which the other checkout is installed")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quantization", default="none")
    parser.add_argument("--prefix", type=int, default=0, help="tokens that all prompts begin with, which are cached")
    parser.add_argument("--jobs", nargs="+", choices=QUICK_JOBS, default=list(QUICK_JOBS))
    given = parser.parse_args()
    print(machine())
    with engine(given.python, given) as other, engine(sys.executable, given) as own:
        compare({"the other": other, "this": own}, {name: QUICK_JOBS[name] for name in given.jobs}, given.rounds)


if __name__ == "__main__":
    main()
