import pytest

from support.gguf_files import unpack_samples


@pytest.fixture(scope="session")
def samples(tmp_path_factory):
    """The folder with the files that llama.cpp made."""
    folder = tmp_path_factory.mktemp("gguf")
    unpack_samples(folder)
    return folder
