"""The levels for Arm, cross-compiled for aarch64 and run under qemu-user."""

import re
import shutil
import subprocess

import pytest

from support.native_check import SOURCE, build_check

COMPILER, OBJDUMP, QEMU = "aarch64-linux-gnu-g++", "aarch64-linux-gnu-objdump", "qemu-aarch64"
HAS_TOOLS = all(map(shutil.which, (COMPILER, OBJDUMP, QEMU)))
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not HAS_TOOLS, reason="needs g++-aarch64-linux-gnu and qemu-user")]


@pytest.fixture(scope="module")
def build():
    levels = {"portable": [], "dotprod": ["-march=armv8.2-a+dotprod"]}
    levels["emulated"] = ["-DTUNE_EMULATE_WIDE", "-O1"]
    return build_check("arm", COMPILER, levels, ["-static", "-DTUNE_BUILDS_DOTPROD", SOURCE / "levels.cpp"])


def test_the_kernels_are_right_on_arm(build):
    result = subprocess.run([QEMU, build / "check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "level portable" in result.stdout and "level dotprod" in result.stdout
    assert re.search(r"[1-9]\d+ checks, 0 wrong", result.stdout)


def test_the_products_are_neon_and_never_scalar(build):
    listing = subprocess.check_output([OBJDUMP, "--disassemble", "--demangle", build / "portable.o"], text=True)
    tiles = [
        code
        for code in listing.split("\n\n")
        if re.search(r"::(multiply_on_vectors|score|mix)<[68][,>]", code.partition("\n")[0])
    ]
    assert len(tiles) >= 10 and any("Int8" in code.partition("\n")[0] for code in tiles)
    for code in tiles:
        assert len(re.findall(r"\tfmla\tv\d+\.4s", code)) >= 6
        assert not re.search(r"\t(fmadd|fmul)\ts\d+", code)
        assert "Int8" not in code.partition("\n")[0] or len(re.findall(r"\tsmull2?\tv\d+\.8h", code)) >= 12


def test_grouped_weights_use_the_dot_product_instruction(build):
    listing = subprocess.check_output([OBJDUMP, "--disassemble", "--demangle", build / "dotprod.o"], text=True)
    tiles = [code for code in listing.split("\n\n") if re.search(r"::multiply_(un)?packed<", code.partition("\n")[0])]
    assert len(tiles) >= 20
    assert all(code.count("\tsdot\t") >= 16 for code in tiles)
