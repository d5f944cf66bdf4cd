"""The host's work for a step of a GPU engine, measured with a device that does nothing. It needs no GPU.

All else is real: the engine's loop with its socket, the scheduler, batch building, and Triton's launches down to the
driver. Left out are the few calls into CUDA: a graph's replay, the head's matmul, two copies and an event.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import tempfile
import time
from types import SimpleNamespace

import msgspec
import torch
import triton
import zmq
from harness import machine
from torch.utils._pytree import tree_map
from triton.backends.compiler import GPUTarget

from tune.engine.config.schema import EngineConfig
from tune.engine.grammar.compiler import Compiler
from tune.engine.launch.builder import build_core
from tune.engine.launch.core_driver import CoreDriver
from tune.engine.launch.mailbox import Mailbox
from tune.engine.protocol import LogitsRules, NewRequest, Sampling
from tune.engine.runtime.child_main import reduce_gc_pauses
from tune.engine.runtime.wire import Wire
from tune.engine.worker.start import backends, startup
from tune.kernels.device import CPU
from tune.kernels.gpu import dense

# A graph's replay costs the host the same for any model. The vocabulary lets each prompt have many different tokens.
MODEL = {"model_type": "llama", "vocab_size": 1024, "hidden_size": 32, "intermediate_size": 32, "dtype": "float32"}
MODEL |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 8192}
STEPS = 1000
# The prompt, the range of the answer's length, and how to sample.
CASES = {
    "greedy decodes": (512, (4000, 4000), Sampling()),
    "top-p decodes": (512, (4000, 4000), Sampling(temperature=0.7, top_p=0.9)),
    "top-p, 512 in and about 256 out": (512, (128, 384), Sampling(temperature=0.7, top_p=0.9)),
    "the same, all with a repetition penalty": (
        512,
        (128, 384),
        Sampling(temperature=0.7),
        LogitsRules(repetition_penalty=1.1),
    ),
}


class NoDevice(type(CPU)):
    name, is_queued = "no device", True

    def send(self, array, into=None):
        return super().send(array.copy(), into)  # as into pinned memory

    def fetch(self, tensors):
        return super().fetch([torch.ones_like(each) for each in tensors])

    def record(self, step, sizes):
        def ones(rows):
            return tree_map(lambda each: each.fill_(1), step(rows))

        result = ones(max(sizes)) if sizes else None
        return lambda rows: result if rows in sizes else ones(rows)


NO_DRIVER = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda _: 0,
    launcher_cls=lambda *_: lambda *_: None,
    utils=SimpleNamespace(
        get_device_properties=lambda _: {"max_shared_mem": 1 << 20}, load_binary=lambda *_: (1, 1, 0, 0, 1024)
    ),
)


def step_times(
    running: int, input_len: int, output_lens: tuple[int, int], sampling: Sampling, rules: LogitsRules | None = None
) -> list[float]:
    knobs = {"max_num_seqs": running, "max_num_batched_tokens": 2048, "cache_memory": "2GiB", "backend": "triton"}
    core = build_core(EngineConfig.of("none", knobs | {"load_format": "dummy", "config": MODEL}), None, lambda _: None)
    reduce_gc_pauses()
    with tempfile.TemporaryDirectory() as folder, (wire := Wire(folder)).socket(zmq.DEALER) as outer:
        wire.connect(outer, wire.listen(inner := wire.socket(zmq.ROUTER), "core"))
        mailbox = Mailbox()
        mailbox.open(inner)
        driver, ids, times = CoreDriver(core, Compiler(None, core.info.vocab_size), mailbox), itertools.count(), []
        for _ in range(400 + STEPS):
            for _ in range(running + 4 - len(core.scheduler.requests)):
                prompt = random.choices(range(MODEL["vocab_size"]), k=input_len)
                request = NewRequest(str(next(ids)), prompt, random.randint(*output_lens), sampling, rules=rules)
                outer.send(msgspec.msgpack.encode(request))
            if len(core.scheduler.requests) < running + 4:
                time.sleep(0.002)
            start = time.perf_counter()
            driver.run_once()
            times.append(time.perf_counter() - start)
            with contextlib.suppress(zmq.Again):
                while True:
                    outer.recv(zmq.NOBLOCK)
            assert len(times) < 400 or len(core.committed) > 0.9 * running
    return times[-STEPS:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--running", type=int, default=256)
    running = parser.parse_args().running
    torch.set_num_threads(1)
    triton.runtime.driver.set_active(NO_DRIVER)
    dense.logits = lambda x, weight, _: x.new_empty(len(x), len(weight))  # or cuBLAS's work would be done here
    startup.choose_gpu = startup.check_backend = lambda *_: None
    backends._open_device = lambda *_: NoDevice()
    print(f"{machine()}; {running} requests running; ms a step, over {STEPS} steps")
    for name, case in CASES.items():
        times = [each * 1e3 for each in step_times(running, *case)]
        p99 = statistics.quantiles(times, n=100)[-1]
        print(f"{name}: median {statistics.median(times):.2f}, mean {statistics.mean(times):.2f}, p99 {p99:.2f}")


if __name__ == "__main__":
    main()
