"""The code for AMX, with its instructions and its vectors in software, so that any machine tests its logic."""

import re
import subprocess

import pytest

from support.native_check import TESTS, build_check


@pytest.mark.slow
def test_the_kernels_are_right_on_amx_in_software():
    software = TESTS / "software_amx"
    flags = ["-O1", "-DTUNE_AMX", "-DTUNE_EMULATE_WIDE", f"-I{software}"]
    folder = build_check("amx", "c++", {"amx": flags}, [software / "levels.cpp"])
    result = subprocess.run([folder / "check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "level amx" in result.stdout and re.search(r"[1-9]\d+ checks, 0 wrong", result.stdout)
