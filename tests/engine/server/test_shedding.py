"""The slo policy in a real deployment."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from support.commands import ENDLESS, ENGINE, tune, up
from tune.engine import SamplingParams

POLICY = ["scheduler.policy=slo", "scheduler.shed=true", "slo.p99_ttft=0.01ms"]


def test_a_request_that_cannot_be_on_time_gets_a_503_until_an_update_loosens_the_slo():
    endless = {"prompt": [1], "max_tokens": 100_000, "ignore_eos": True, "stream": True}
    small = {"prompt": [2] * 50, "max_tokens": 2}
    with up(*ENDLESS, *POLICY) as server, httpx.Client(base_url=server.url, timeout=60) as http:
        engine = server.child(ENGINE)
        with http.stream("POST", "/v1/completions", json=endless) as stream:
            lines = stream.iter_lines()
            next(lines)
            for more in ({}, {"stream": True}, {"n": 3}):
                refused = http.post("/v1/completions", json=small | more)
                assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
                assert "scheduler.shed" in refused.json()["error"]["message"]
            update = tune("up", *ENDLESS, *POLICY, "slo.p99_ttft=1m", "server.port=0")
            assert update.returncode == 0, update.stderr
            assert http.post("/v1/completions", json=small).status_code == 200
        assert server.child(ENGINE) == engine


@pytest.mark.slow
@pytest.mark.parametrize("more", [[], ["speculative.method=ngram"], ["parallel.pipeline=2"]], ids=str)
def test_a_crowd_gets_the_tokens_that_it_gets_alone_under_a_fixed_budget(tiny, make_llm, more):
    prompts = [[3 + index, 4, 5] * (1 + 7 * index) for index in range(12)]
    alone = make_llm().generate(prompts, SamplingParams(seed=1, max_tokens=30), use_tqdm=False)
    slo = "slo={p99_ttft: 20ms, p99_itl: 3ms}"
    with up(tiny, "cache.memory=16MiB", "scheduler.policy=slo", slo, *more) as server, ThreadPoolExecutor(12) as pool:
        bodies = [{"prompt": prompt, "seed": 1, "max_tokens": 30, "return_token_ids": True} for prompt in prompts]
        answers = list(pool.map(lambda body: httpx.post(f"{server.url}/v1/completions", json=body, timeout=60), bodies))
    assert [each.json()["choices"][0]["token_ids"] for each in answers] == [each.outputs[0].token_ids for each in alone]
