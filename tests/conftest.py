import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest

# The suite is the same with or without a GPU. Triton reads its switch on import, which transformers may cause.
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
# Tests run side by side, and torch's idle threads would spin on the other's core.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE"}
# int4 keeps its weights there.
os.environ |= {"HF_ASSETS_CACHE": tempfile.mkdtemp(prefix="tune-test-assets-")}
# The tests start hundreds of processes, which must not each compile the sources.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

from support import interpreter
from support.models import save_llama, save_llama_with_sentencepiece

interpreter.speed_up()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make many objects and no garbage, so the collector is off for them and never looks at them later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def pytest_unconfigure():
    shutil.rmtree(os.environ["HF_ASSETS_CACHE"])


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny float32 Llama."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    save_llama(folder)
    return str(folder)


@pytest.fixture(scope="session")
def sentencepiece_model(tmp_path_factory):
    """The folder of a tiny Llama whose tokenizer is only a tokenizer.model."""
    folder = tmp_path_factory.mktemp("sentencepiece")
    save_llama_with_sentencepiece(folder)
    return folder


@pytest.fixture(scope="session")
def drafts(tmp_path_factory):
    """A folder with a tiny `target`, a `draft` model for it, and heads in each layout."""
    from support.drafts import save_all

    folder = tmp_path_factory.mktemp("drafts")
    save_all(folder)
    return folder


@pytest.fixture(scope="session")
def repository():
    return Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _empty_folder_and_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TUNE_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("TUNE_API_KEY", raising=False)


@pytest.fixture
def make_llm(tiny):
    """Makes engines, and checks afterwards that none holds a block."""
    from tune.engine import LLM

    made = []

    def make(model=tiny, **knobs):
        made.append(LLM(model, **{"cache_memory": "16MiB"} | knobs))
        return made[-1]

    yield make
    assert [llm.core.kv_cache.pool.num_used for llm in made] == [0] * len(made)
