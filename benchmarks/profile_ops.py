"""Where the native backend's time goes. Start here before tuning a kernel.

ops         each op's share of a step, for several jobs
many_cores  the tasks and barriers of a step of Llama 3.1 8B, and how busy they could keep many threads
"""

import argparse
import math
import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from harness import SMOLLM2, machine

from tune.engine import LLM
from tune.engine.protocol import NewRequest
from tune.kernels.cpu import _native
from tune.tuner.recipe import files


@dataclass(frozen=True)
class StepShape:
    """A step in which each of some requests computes `tokens`, after `context` earlier ones."""

    requests: int
    context: int
    tokens: int = 1
    is_shared: bool = False  # whether the requests have one prefix


STEPS = {
    "one stream": StepShape(1, 100),
    "32 streams": StepShape(32, 190),
    "prefill": StepShape(1, 0, 1024),
    "8 long streams": StepShape(8, 2048),
    "32 streams behind one prefix": StepShape(32, 2000, is_shared=True),
}
MANY_CORES_STEPS = {"one stream": StepShape(1, 500), "32 streams": StepShape(32, 20), "prefill": StepShape(1, 0, 512)}
LAYERS_KEPT = 1 / 16  # of the 8B, and as much of its vocabulary


@dataclass
class Call:
    """One run of one op."""

    name: str
    seconds: float
    loops: list[int] = field(default_factory=list)  # the tasks of each parallel loop


class ProfiledProgram:
    """Stands in for a native program, and adds what its ops did to `calls`."""

    calls: list[Call] = []  # noqa: RUF012
    native = _native.Program

    def __init__(self, device: _native.Device) -> None:
        self._program = self.native(device)
        self._names: list[str] = []

    def __getattr__(self, name: str) -> Callable[..., None]:
        def append(*operands: Any) -> None:
            shape = f" {operands[0].outputs}×{operands[0].inputs}" if name == "linear" else ""
            self._names.append(name + shape)
            getattr(self._program, name)(*operands)

        return append

    def run(self, rows: int) -> None:
        found = self._program.profile(rows)
        self.calls.extend(Call(name, *each) for name, each in zip(self._names, found, strict=True))


def profile(llm: LLM, shape: StepShape, steps: int) -> tuple[float, list[Call]]:
    """Runs such steps, and returns the seconds and the calls of the median one."""
    core = llm.core

    def add(count: int, length: int) -> list[Any]:
        prefix = random.choices(range(1000), k=length - 8) if shape.is_shared else []
        requests = []
        for _ in range(count):
            prompt = prefix + random.choices(range(1000), k=length - len(prefix))
            requests.append(core.scheduler.add(NewRequest(str(random.random()), prompt, 64 if shape.context else 1)))
            while shape.is_shared and not requests[0].num_produced:  # the others then find its blocks
                core.step()
        return requests

    if shape.context:
        requests = add(shape.requests, shape.context)
        while not all(request.num_produced for request in requests):
            core.step()
    measured = []
    for _ in range(steps):
        if not shape.context:
            add(shape.requests, shape.tokens)
        ProfiledProgram.calls.clear()
        start = time.perf_counter()
        core.step()
        measured.append((time.perf_counter() - start, list(ProfiledProgram.calls)))
    for request_id in list(core.scheduler.requests):
        core.scheduler.abort(request_id)
    return sorted(measured, key=lambda each: each[0])[steps // 2]


def ops(given: argparse.Namespace) -> None:
    knobs = {"quantization": given.quantization, "isa": given.isa, "cache_memory": "4GiB", "max_model_len": 4096}
    llm = LLM(given.model, max_num_batched_tokens=1024, **knobs)
    print(f"{given.model}, {llm.info.backend}")
    for name in given.steps:
        seconds, calls = profile(llm, STEPS[name], 15 if STEPS[name].context else 3)
        by_op = defaultdict[str, float](float)
        for call in calls:
            by_op[call.name] += call.seconds
        by_op["outside the kernels"] = seconds - sum(by_op.values())
        print(f"{name}: {seconds * 1e3:.2f} ms")
        for op, spent in sorted(by_op.items(), key=lambda each: -each[1]):
            if spent > 0.003 * seconds:
                print(f"  {spent / seconds:6.1%} {spent * 1e3:9.3f} ms  {op}", flush=True)


def many_cores(given: argparse.Namespace) -> None:
    """One thread gives each op's time, and a pool of many threads its tasks, which are taken to be equally long."""
    config = dict(files.load(["llama8b"]).recipe.model.config)
    config |= {key: int(config[key] * LAYERS_KEPT) for key in ("num_hidden_layers", "vocab_size")}
    knobs = {"load_format": "dummy", "config": config, "cache_memory": "256MiB", "max_model_len": 1024}
    one, many = (LLM("none", threads=count, isa=given.isa, **knobs) for count in (1, given.threads))
    for name, shape in MANY_CORES_STEPS.items():
        timed, counted = (profile(llm, shape, 3 if shape.context else 1)[1] for llm in (one, many))
        work = waited = 0.0
        tasks_by_op = {}
        for call, (tasks, *_) in zip(timed, (each.loops[::-1] for each in counted), strict=True):
            work += call.seconds
            waited += call.seconds / tasks * math.ceil(tasks / given.threads) * given.threads
            tasks_by_op[call.name] = tasks
        barriers = sum(tasks > 1 for call in counted for tasks in call.loops) / config["num_hidden_layers"]
        print(
            f"{name}: {given.threads} threads could be {work / waited:.0%} busy, with {barriers:.0f} barriers a layer"
        )
        print("  tasks: " + ", ".join(f"{op} {tasks}" for op, tasks in tasks_by_op.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=["ops", "many_cores"], default="ops")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--quantization", default="none")
    parser.add_argument("--isa", default="auto")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=list(STEPS))
    parser.add_argument("--threads", type=int, default=64, help="for many_cores")
    given = parser.parse_args()
    torch.set_num_threads(1)  # as in a server
    _native.Program = ProfiledProgram
    print(machine())
    {"ops": ops, "many_cores": many_cores}[given.part](given)


if __name__ == "__main__":
    main()
