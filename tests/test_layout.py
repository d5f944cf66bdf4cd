"""The boundaries between the parts."""

import ast
import subprocess
import sys

import pytest

FORBIDDEN = {
    "kernels": ["tune.engine", "tune.tuner", "tune.cli"],
    "engine": ["tune.tuner", "tune.cli"],
    "tuner": ["tune.cli"],
    "engine/core": ["tune.engine.worker", "tune.engine.executor", "tune.engine.models", "tune.kernels", "zmq", "time"],
    "engine/worker": ["tune.engine.core"],
    "engine/models": ["tune.engine.core", "tune.kernels.cpu"],
    "engine/executor": ["tune.engine.core"],
}


def imports_of(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{file} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_point_one_way(repository, folder):
    files = list((repository / folder).rglob("*.py"))
    banned = tuple(f"{name}." for name in [*FORBIDDEN[folder], "pickle"])
    assert files
    assert [(file.name, name) for file in files for name in imports_of(file) if f"{name}.".startswith(banned)] == []


def test_the_core_and_the_tuner_load_no_torch():
    modules = (
        "tune.cli, tune.engine.core.loop, tune.tuner.certify.verify, tune.tuner.bench.serve, tune.tuner.commands.up"
    )
    code = f"import sys, {modules}; print([name for name in ('torch', 'transformers') if name in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_kernels_does_not_hide_the_package_that_transformers_needs(repository):
    assert not (repository / "kernels/__init__.py").exists()
