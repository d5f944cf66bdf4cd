"""Builds check.cpp, which tests the kernels without Python, with some levels of one compiler."""

import hashlib
import shutil
import subprocess
from pathlib import Path

TESTS = Path(__file__).parents[1] / "kernels/cpu"
REPOSITORY = Path(__file__).parents[2]
SOURCE = REPOSITORY / "kernels/cpu/src"


def build_check(name, compiler, levels, link_flags):
    """Returns a folder with the program `check` and each level's object. `levels` has their flags.

    Each version of the sources, the flags and the compiler is built once.
    """
    inputs = [
        *sorted(SOURCE.rglob("*.*")),
        TESTS / "check.cpp",
        *sorted(TESTS.rglob("*.h")),
        Path(shutil.which(compiler)),
    ]
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, inputs)) + repr((levels, link_flags)).encode())
    folder = REPOSITORY / "build" / name / digest.hexdigest()[:16]
    if (folder / "check").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    command = [compiler, "-std=c++20", "-O3", "-ffp-contract=off", "-fno-math-errno", "-Wno-psabi"]
    level_source = [f"-I{SOURCE}", "-c", SOURCE / "level.cpp"]
    builds = [
        subprocess.Popen([*command, *flags, f"-DTUNE_LEVEL={level}", *level_source, "-o", folder / f"{level}.o"])
        for level, flags in levels.items()
    ]
    assert [process.wait() for process in builds] == [0] * len(levels)
    parts = [TESTS / "check.cpp", *folder.glob("*.o"), SOURCE / "exchange.cpp", SOURCE / "pool.cpp"]
    subprocess.run(
        [*command, "-O1", f"-I{SOURCE}", "-pthread", *link_flags, *parts, "-o", folder / "linked"], check=True
    )
    (folder / "linked").rename(folder / "check")
    return folder
