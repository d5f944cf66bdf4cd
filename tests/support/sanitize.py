"""Runs the C++ under GCC's sanitizers: `make sanitize`.

check.cpp runs under all three. The Python tests of the kernels and of whole engines run on a module that is built with
those for addresses and undefined behaviour.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import nanobind
import pytest

ROOT, MODULE = Path(__file__).parents[2], "tune.kernels.cpu._native"
TESTS = [
    "kernels/cpu/test_backend.py",
    "kernels/test_family_ops.py",
    "kernels/test_latent_ops.py",
    "kernels/test_recurrent_ops.py",
    "kernels/test_sampling.py",
    "engine/test_together.py",
]


def build(sanitizers, *targets):
    folder = ROOT / "build/sanitize" / sanitizers.replace(",", "-")
    settings = {
        "CMAKE_CXX_FLAGS": f"-O1 -g1 -fsanitize={sanitizers} -fno-sanitize-recover=all",
        "Python_EXECUTABLE": sys.executable,
        "nanobind_DIR": nanobind.cmake_dir(),
        "TUNE_CHECK": ROOT / "tests/kernels/cpu/check.cpp",
    }
    defined = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(["cmake", "-GNinja", "-S", ROOT / "kernels/cpu", "-B", folder, *defined], check=True)
    subprocess.run(["cmake", "--build", folder, "--target", *targets], check=True)
    return folder


def run_tests_on(module_file):
    """Processes that a test starts would load the plain module, so those tests are left out."""
    spec = importlib.util.spec_from_file_location(MODULE, module_file)
    sys.modules[MODULE] = importlib.import_module("tune.kernels.cpu")._native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[MODULE])
    return pytest.main(
        ["-q", "-s", "-k", "not triton and not several", *(str(ROOT / "tests" / each) for each in TESTS)]
    )


def main():
    # ThreadSanitizer cannot follow the address randomisation of newer kernels.
    subprocess.run(["setarch", "--addr-no-randomize", build("thread", "check") / "check"], check=True)
    folder = build("address,undefined", "check", "_native")
    subprocess.run([folder / "check"], check=True)
    libraries = [subprocess.getoutput(f"c++ -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    environment = os.environ | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    return subprocess.run([sys.executable, __file__, next(folder.glob("_native*.so"))], env=environment).returncode


if __name__ == "__main__":
    sys.exit(run_tests_on(sys.argv[1]) if sys.argv[1:] else main())
