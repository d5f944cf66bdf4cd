"""Real machine code for an A100 and an H100, of every kernel that an engine launches."""

import ast
import json
import os
import subprocess
import sys

import pytest

SHARED_BYTES = 99 << 10  # what an A10, L4 or RTX card gives a program; an A100 gives 163 KiB and an H100 227
pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]  # minutes, whenever a kernel has changed
on_both = pytest.mark.parametrize("capability", [80, 90], ids=["sm_80", "sm_90"])


@pytest.fixture(scope="module")
def built(repository):
    """Like the C++, a kernel is built again only when its source or its compiler has changed."""
    environment = os.environ | {"PYTHONPATH": str(repository / "tests"), "TRITON_INTERPRET": "0"}
    environment |= {"TRITON_CACHE_DIR": str(repository / "build/triton"), "TRITON_DISABLE_LINE_INFO": "1"}
    command = [sys.executable, "-m", "support.compile_kernels"]
    runs = {n: subprocess.Popen([*command, str(n)], env=environment, stdout=subprocess.PIPE) for n in (80, 90)}
    outputs = {n: run.communicate()[0] for n, run in runs.items()}
    assert [run.returncode for run in runs.values()] == [0, 0]
    return {n: json.loads(output) for n, output in outputs.items()}


def launched_in_the_source(repository):
    for file in (repository / "kernels/gpu").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Subscript):
                yield node.func.value.id


@on_both
def test_every_kernel_compiles_and_fits(repository, built, capability):
    kernels = [kernel for case in built[capability].values() for kernel in case["kernels"]]
    assert {kernel["name"] for kernel in kernels} == set(launched_in_the_source(repository))
    assert [kernel for kernel in kernels if kernel["shared_bytes"] > SHARED_BYTES] == []


def test_no_register_changes_under_an_h100s_matrix_instruction(built):
    assert [kernel for case in built[90].values() for kernel in case["kernels"] if kernel["races"]] == []


def matmuls(case):
    return [kernel for kernel in case["kernels"] if kernel["name"] in ("_matmul", "_grouped")]


def test_an_h100_multiplies_fp8_layers_in_fp8_at_every_batch_size(built):
    of_the_mlp = [kernel for kernel in matmuls(built[90]["fp8"]) if kernel["constants"]["LAYOUT"]["outputs"] == 2000]
    assert [kernel["multiplies_fp8"] for kernel in of_the_mlp] == [True] * 3


def test_packed_codes_are_unpacked_in_registers(built):
    packed = [kernel for kernel in matmuls(built[90]["int4 experts"]) if kernel["constants"]["LAYOUT"]["is_packed"]]
    assert packed and [kernel for kernel in packed if kernel["stores_in_loops"]] == []


@on_both
def test_the_kernels_of_16_bit_layers_keep_to_their_registers(built, capability):
    kernels = [k for name, case in built[capability].items() if "float32" not in name for k in case["kernels"]]
    assert [kernel for kernel in kernels if kernel["spilled_bytes"] > 64] == []


@on_both
def test_serving_compiles_nothing_and_waits_only_for_results(built, capability):
    engines = {name: case for name, case in built[capability].items() if "parts" not in name}
    for name, case in engines.items():
        assert (name, case["late"], case["waits"]) == (name, [], ["an event"])


@on_both
def test_a_deterministic_engine_runs_one_kernel_for_any_batch(built, capability):
    kernels = built[capability]["deterministic"]["kernels"]
    layouts = [kernel["constants"]["LAYOUT"] for kernel in kernels if kernel["name"] == "_matmul"]
    shapes = [(layout["outputs"], layout["width"]) for layout in layouts]
    of_the_model = [shape for shape in shapes if shape[0] >= 4096]  # the others are the self-check's
    assert sorted(of_the_model) == [(4096, 4096), (4096, 14336), (6144, 4096), (28672, 4096), (128256, 4096)]
    names = [kernel["name"] for kernel in kernels]
    assert (names.count("_attend"), names.count("_merge"), names.count("_sample")) == (1, 0, 1)
