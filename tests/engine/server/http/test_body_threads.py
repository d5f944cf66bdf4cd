"""Long work keeps to its own thread."""

import asyncio
import json
import threading

import pytest

from tune.engine.server.http.body_threads import BodyThreads

MANY_MESSAGES = json.dumps({"messages": [{"role": "user", "content": ""}] * 1000}).encode()


@pytest.mark.parametrize("large", [b" " * (8 << 20), b" " * (200 << 10), MANY_MESSAGES], ids=len)
def test_a_small_body_is_prepared_while_large_ones_wait(large):
    async def main():
        threads, gate = BodyThreads(), threading.Event()
        held_up = [asyncio.create_task(threads.run(large, lambda: gate.wait(30))) for _ in range(40)]
        await asyncio.sleep(0)
        await threads.run(b'{"prompt": "a"}', gate.set)
        return await asyncio.gather(*held_up)

    assert all(asyncio.run(main()))
