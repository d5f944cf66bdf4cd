"""AsyncLLM streams what LLM returns, and fails its requests when its core is lost."""

import asyncio
from pathlib import Path

import psutil
import pytest

from support.commands import is_gone
from tune.engine import AsyncLLM, ConfigError, EngineError, RequestError, SamplingParams
from tune.engine.runtime import replica

LONG = SamplingParams(max_tokens=1000, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(tiny):
    with AsyncLLM(tiny, cache_memory="16MiB", max_num_seqs=4) as engine:
        yield engine


async def last(outputs):
    return [output async for output in outputs][-1]


def test_concurrent_streams_equal_offline_generation_on_any_loop(engine, make_llm):
    prompts = [f"hello {i}" for i in range(10)]
    params = [SamplingParams(seed=i, max_tokens=30, stop=["e", "o"]) for i in range(10)]

    async def run():
        return await asyncio.gather(*(last(engine.generate(*request)) for request in zip(prompts, params, strict=True)))

    expected = [output.outputs for output in make_llm().generate(prompts, params, use_tqdm=False)]
    for _ in range(2):
        assert [output.outputs for output in asyncio.run(run())] == expected


def test_abort_ends_a_stream_and_an_id_runs_once(engine):
    async def run():
        stream = engine.generate("hello", LONG, "mine")
        await anext(stream)
        with pytest.raises(RequestError, match="already running"):
            await anext(engine.generate("hello", LONG, "mine"))
        await engine.abort("mine")
        return await last(stream)

    output = asyncio.run(run())
    assert (output.request_id, output.finished, output.outputs[0].finish_reason) == ("mine", True, "abort")


def test_a_dead_core_fails_its_requests_and_shutdown_leaves_nothing(tiny):
    before = set(psutil.Process().children())
    with AsyncLLM(tiny, cache_memory="16MiB") as engine:
        (core,) = set(psutil.Process().children()) - before
        (socket,) = {c.laddr for c in core.net_connections("unix") if c.laddr}

        async def run():
            core.suspend()
            waiting = asyncio.create_task(last(engine.generate("hello", LONG)))
            await asyncio.sleep(0.1)
            core.kill()
            for request in (waiting, last(engine.generate("again"))):
                with pytest.raises(EngineError, match="stopped"):
                    await request

        asyncio.run(run())
    assert is_gone(core)
    assert not Path(socket).parent.exists()


def test_a_start_that_fails_in_the_core_raises_its_error(tiny):
    before = psutil.Process().children()
    with pytest.raises(ConfigError, match="max_model_len is 5000"):
        AsyncLLM(tiny, max_model_len=5000)
    assert psutil.Process().children() == before


def test_a_frozen_core_fails_its_requests(tiny, monkeypatch):
    monkeypatch.setattr(replica, "FREEZE_TIMEOUT_S", 2)
    before = set(psutil.Process().children())
    with AsyncLLM(tiny, cache_memory="16MiB") as engine:
        (core,) = set(psutil.Process().children()) - before
        core.suspend()
        with pytest.raises(EngineError, match="stopped"):
            asyncio.run(last(engine.generate("hello", LONG)))
