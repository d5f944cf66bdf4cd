"""The memory and time that loading quantized weights takes, and an 8B model at 4 bits in a server."""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import psutil
from harness import Job, machine, tune_over_http

# Prints by how many bytes starting an engine raises the peak of a fresh process, and the seconds that it takes.
# That is what a deployment's engine process does. The tokenizer is in the API server, whatever the weights.
_LOAD = """
import json, sys, time, psutil
import tune.engine.worker.start.startup
from tune.engine.config.schema import EngineConfig
from tune.engine.launch.builder import build_core
from tune.engine.models.loading import hub
config = EngineConfig.of(sys.argv[1], {"cache_memory": "256MiB", "max_model_len": 512, **json.loads(sys.argv[2])})
before = psutil.Process().memory_info().rss
start = time.perf_counter()
build_core(config, hub.locate(config.model), report=lambda _: None)
seconds = time.perf_counter() - start
print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) - before, seconds)
"""


def load(model: str | Path, **knobs: object) -> tuple[int, float]:
    """Starts an engine in a fresh process. Returns the growth of its peak memory in bytes, and the seconds."""
    peak_bytes, seconds = subprocess.check_output([sys.executable, "-c", _LOAD, model, json.dumps(knobs)]).split()
    return int(peak_bytes), float(seconds)


def peak_bytes_of(process: psutil.Process) -> int:
    return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])


def serve_8b() -> None:
    """Adds up the peaks of all the server's processes, though they need not coincide and share libraries."""
    settings = ["model.load_format=dummy", "model.quantization=int4", "cache.memory=512MiB"]
    with tune_over_http("llama8b", *settings) as run:
        job = Job(requests=4, at_once=4, input_len=64, output_len=16)
        seconds = run(job)
        peaks = [peak_bytes_of(child) for child in psutil.Process().children(recursive=True)]
    print(
        f"llama8b with int4: {len(peaks)} processes peaked at {sum(peaks) / 2**30:.2f} GiB; a job took {seconds:.0f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoints", nargs="*", type=Path, help="GGUF files, or folders of safetensors")
    parser.add_argument("--int4", metavar="MODEL", help="also start this model in 16 bits, and twice with int4")
    parser.add_argument("--8b", dest="serves_8b", action="store_true", help="also serve llama8b with dummy weights")
    options = parser.parse_args()
    print(machine())
    for path in options.checkpoints:
        size_bytes = sum(file.stat().st_size for file in ([path] if path.is_file() else path.glob("*.safetensors")))
        peak_bytes, seconds = load(path)
        growth = peak_bytes / size_bytes
        print(f"{path.name}, {size_bytes / 2**20:.0f} MiB: the peak grew by {growth:.2f}× that, {seconds:.1f} s")
    for quantization in ("none", "int4", "int4") if options.int4 else ():
        peak_bytes, seconds = load(options.int4, quantization=quantization)
        print(f"model.quantization={quantization}: the peak grew by {peak_bytes / 2**20:.0f} MiB, {seconds:.1f} s")
    if options.serves_8b:
        serve_8b()


if __name__ == "__main__":
    main()
