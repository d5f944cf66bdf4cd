"""Servers with an API key, and clients for them. The tests of one file share a server."""

import anthropic
import httpx
import openai
import pytest

from support.commands import up
from support.models import SMOLLM2, save_llama
from support.templates import AGENT

KEY = "sesame"


def serve(tmp_path_factory, *arguments):
    return up(*arguments, env={"TUNE_API_KEY": KEY, "TUNE_HOME": str(tmp_path_factory.mktemp("home"))})


@pytest.fixture
def api_key():
    return KEY


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    with serve(tmp_path_factory, tiny, "cache.memory=16MiB", "server.served_model_name=[tiny, alias]") as server:
        yield server


@pytest.fixture(scope="module")
def smollm2_server(tmp_path_factory):
    with serve(tmp_path_factory, SMOLLM2, "cache.memory=1GiB", "server.served_model_name=smol") as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def smollm2(smollm2_server):
    with openai.OpenAI(base_url=f"{smollm2_server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=60) as http:
        yield http


@pytest.fixture(scope="module")
def agent_server(tmp_path_factory):
    """Its model has a long context and a template with tools, and thinks if it is asked to."""
    folder = tmp_path_factory.mktemp("agent")
    save_llama(folder, max_position_embeddings=8192)
    (folder / "chat_template.jinja").write_text(AGENT)
    with serve(tmp_path_factory, folder, "cache.memory=32MiB", "server.served_model_name=agent") as server:
        yield server


@pytest.fixture
def openai_sdk(agent_server):
    with openai.OpenAI(base_url=f"{agent_server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def anthropic_sdk(agent_server):
    with anthropic.Anthropic(base_url=agent_server.url, api_key=KEY, max_retries=0) as client:
        yield client
