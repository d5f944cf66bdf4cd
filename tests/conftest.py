import os
from pathlib import Path

import pytest

# The suite is the same with or without a GPU. Triton reads its switch on import, which transformers may cause.
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
# Tests run side by side, and torch's idle threads would spin on the other's core.
os.environ |= {"OMP_WAIT_POLICY": "PASSIVE"}

from support import interpreter
from support.drafts import save_all
from support.models import save_llama, save_llama_with_sentencepiece
from tune.engine.runtime.child_main import calm_the_collector

interpreter.speed_up()


def pytest_collection_finish():
    calm_the_collector()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny float32 Llama."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    save_llama(folder)
    return str(folder)


@pytest.fixture(scope="session")
def sentencepiece_model(tmp_path_factory):
    """The folder of a tiny Llama whose tokenizer is only a tokenizer.model."""
    save_llama_with_sentencepiece(folder := tmp_path_factory.mktemp("sentencepiece"))
    return folder


@pytest.fixture(scope="session")
def drafts(tmp_path_factory):
    """A folder with a tiny `target`, a `draft` model for it, and heads in each layout."""
    save_all(folder := tmp_path_factory.mktemp("drafts"))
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
    assert [llm.core.scheduler.pool.num_used for llm in made] == [0] * len(made)
