"""Checks the GPU backend and measures it, on Llama 3.1 8B's shape with random weights in bfloat16.

It downloads nothing and runs from a bare checkout, with torch, triton, transformers, pydantic, msgspec, psutil and
pyyaml. It exits with 1 if a check fails or a part crashes; the other parts still run.
"""

import argparse
import sys
import time
import traceback
import types
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
if "tune" not in sys.modules:  # the checkout stands in for the package
    sys.modules["tune"] = types.ModuleType("tune")
    sys.modules["tune"].__path__ = [str(ROOT)]

import gpu_checks  # noqa: E402
import gpu_speed  # noqa: E402
import torch  # noqa: E402
import triton  # noqa: E402
import yaml  # noqa: E402
from gpu_bench import Bench, Sizes  # noqa: E402

from tune.engine.errors import ConfigError  # noqa: E402

PARTS = {
    "kernels": gpu_checks.kernels,
    "families": gpu_checks.families,
    "formats": gpu_checks.formats,
    "model": gpu_checks.whole_model,
    "deterministic": gpu_checks.determinism,
    "speed": gpu_speed.engine,
    "transformers": gpu_speed.transformers,
    "attention": gpu_speed.attention,
    "matmuls": gpu_speed.matmuls,
    "variants": gpu_speed.variants,
    "compile": gpu_speed.compiled,
}


def run(bench: Bench, parts: list[str]) -> bool:
    for name in parts:
        start = time.perf_counter()
        try:
            with bench.device.current():
                PARTS[name](bench)
        except Exception:
            traceback.print_exc()
            bench.failed.append(f"{name} crashed")
        bench.device.give_back()
        print(f"[{name}: {time.perf_counter() - start:.0f} s]\n", flush=True)
    print(f"Failed: {', '.join(bench.failed)}" if bench.failed else "No check failed.")
    return not bench.failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all but compile, which is slow")
    parts = parser.parse_args().parts or list(PARTS)[:-1]
    if unknown := set(parts) - set(PARTS):
        parser.error(f"there is no part {', '.join(sorted(unknown))}")
    try:
        bench = Bench(yaml.safe_load((ROOT / "recipes/llama8b.yaml").read_text())["model"]["config"], Sizes())
    except ConfigError as error:
        parser.error(str(error))
    print(f"{bench.device.name}, torch {torch.__version__}, Triton {triton.__version__}\n")
    sys.exit(0 if run(bench, parts) else 1)


if __name__ == "__main__":
    main()
