"""Damages the headers of the GGUF samples at random, and opens each result under a cap on memory and time.

    PYTHONPATH=tests python -m support.gguf_fuzz FIRST_SEED LAST_SEED

A file must be refused with a short ConfigError that names it, or else have all its weights inside it.
"""

import random
import re
import resource
import signal
import struct
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil

from support.gguf_files import unpack_samples
from tune.engine.config.model import ModelConfig
from tune.engine.errors import ConfigError
from tune.engine.models.gguf.split_set import Part
from tune.engine.models.loading import checkpoints, hub

MEMORY_BYTES = 256 << 20  # beyond what the imports take
CPU_S = 2  # for one file
NUMBERS = [0, 1, 2, 3, 9, 31, 255, 256, 4096, 65535, 1 << 20, (1 << 31) - 1, 1 << 31, (1 << 32) - 1]
HUGE = [1 << 32, 1 << 40, (1 << 63) - 1, 1 << 63, (1 << 64) - 1]
FLOATS = [0.0, -1.0, 1.0, 1e-45, 1e29, float("inf"), float("nan")]


def damaged(content, header_bytes, rng):
    """Most changes fall just after a name, where the types, counts, sizes and offsets are."""
    content = bytearray(content)
    names = rb"\w{3,}\.[\w.]+"
    fields = [4, 8, 16, *(found.end() for found in re.finditer(names, content[:header_bytes]))]
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        at = rng.choice(fields) + rng.choice([-1, 0, 4, 4, 4, 8, 12, 16, 20, 24])
        if rng.random() < 0.2:
            at = rng.randrange(header_bytes)
        new = rng.choice(
            [
                struct.pack("<I", rng.choice(NUMBERS)),
                struct.pack("<I", rng.randrange(45)),
                struct.pack("<Q", rng.choice(NUMBERS + HUGE)),
                struct.pack("<f", rng.choice(FLOATS)),
                rng.randbytes(1),
            ]
        )
        content[at : at + len(new)] = new
    return content[: rng.randrange(len(content))] if rng.random() < 0.05 else content


def open_fully(path):
    model = ModelConfig(name=str(path))
    checkpoint = checkpoints.at(hub.locate(model))
    spec = checkpoint.spec(model)
    checkpoint.pooling(spec, True)
    checkpoint.generation_config()
    checkpoint.tokenizer_definition(False)
    assert spec.parameters < 8 * path.stat().st_size


def main(seeds, folder):
    unpack_samples(folder)
    files = sorted(file for file in folder.glob("*.gguf") if "-of-" not in file.name)
    sources = [(file.read_bytes(), Part.open(file).header.size_bytes) for file in files]
    open_fully(files[0])
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + MEMORY_BYTES,) * 2)
    outcomes = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        (path := folder / f"fuzzed-{seed}.gguf").write_bytes(damaged(*rng.choice(sources), rng))
        signal.setitimer(signal.ITIMER_PROF, CPU_S)  # its signal ends the process
        try:
            open_fully(path)
            outcomes["opened"] += 1
        except ConfigError as error:
            assert path.name in str(error) and len(str(error)) < 1000, f"seed {seed}: {error}"
            outcomes["refused"] += 1
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
        path.unlink()
    signal.setitimer(signal.ITIMER_PROF, 0)
    print(outcomes["opened"], "opened,", outcomes["refused"], "refused")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(range(int(sys.argv[1]), int(sys.argv[2])), Path(name))
