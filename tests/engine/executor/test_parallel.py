"""Workers in processes of their own give the answers of a single one."""

import asyncio
import gc
import os

import psutil
import pytest

from support.commands import WORKER, is_gone
from support.drafts import settings
from support.marks import slow
from support.mixed import PARAMS, PROMPTS, results
from support.models import SMOLLM2, random_prompt, save_llama
from tune.engine import LLM, AsyncLLM, ConfigError, EngineError, SamplingParams
from tune.engine.config.schema import EngineConfig
from tune.engine.models.drafts import files
from tune.engine.models.footprint import Footprint
from tune.engine.models.loading import hub
from tune.kernels import host

pytestmark = pytest.mark.filterwarnings("ignore:.* workers with")
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


@pytest.fixture
def real_workers():
    """For a test of the processes themselves. Checks afterwards that they have ended with their engine."""
    yield
    gc.collect()
    assert workers() == []


def workers():
    return [each for each in psutil.Process().children() if not is_gone(each) and WORKER in each.cmdline()]


def with_small_cache(folder, **knobs):
    """Returns a config that has to chunk prompts and to preempt."""
    config = EngineConfig.of(folder, {"max_model_len": 144, "max_num_batched_tokens": 23} | knobs)
    model = hub.model_spec(config.model, folder)
    footprints = Footprint.of_workers(config, model, files.read(config, model, folder, weights=True))
    return EngineConfig.of(config, {"cache_memory": 9 * max(each.block_bytes for each in footprints)})


def tokens(answers):
    return [[choice.token_ids for choice in choices] for choices, _ in answers]


def logprobs(answers):
    return [choice.cumulative_logprob for choices, _ in answers for choice in choices]


@pytest.fixture(scope="module")
def single_worker(drafts):
    return {
        dtype: results(LLM(drafts / "target", cache_memory="16MiB", dtype=dtype)) for dtype in ("float32", "bfloat16")
    }


@pytest.mark.parametrize(
    ("method", "knobs"),
    [
        ("draft", {"tensor": 2}),
        slow("eagle3", {"tensor": 3, "enforce_eager": True}),
        slow("ngram", {"tensor": 2, "pipeline": 2}),
        slow("eagle", {"tensor": 2, "pipeline": 2}),
        slow("medusa", {"tensor": 3, "backend": "reference", "async_scheduling": True}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("forked_engines")
def test_tensor_parallelism_gives_the_same_tokens(drafts, single_worker, method, knobs):
    llm = LLM(with_small_cache(drafts / "target", **knobs, **settings(drafts, method)))
    for _ in range(2):  # the second time with cache hits
        got = results(llm)
        assert tokens(got) == tokens(single_worker["float32"])
        assert logprobs(got) == pytest.approx(logprobs(single_worker["float32"]), abs=1e-2)
    load = llm.core.scheduler.load
    assert load.accepted_tokens > 20 and load.preemptions > 0 and load.used_blocks == 0
    assert llm.generate([PROMPTS[-1]] * 2, GREEDY, use_tqdm=False)[1].num_cached_tokens > 0


@pytest.mark.parametrize(
    ("method", "dtype", "knobs"),
    [
        ("draft", "float32", {"pipeline": 2}),
        slow("eagle3", "bfloat16", {"pipeline": 2, "layers": [3, 3]}),  # with a tap on either stage
        slow(None, "bfloat16", {"pipeline": 3, "layers": [1, 1, 4]}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("forked_engines")
def test_a_pipeline_gives_exactly_the_same_answers(drafts, single_worker, method, dtype, knobs):
    llm = LLM(with_small_cache(drafts / "target", dtype=dtype, **knobs, **(settings(drafts, method) if method else {})))
    assert results(llm) == results(llm) == single_worker[dtype]
    load = llm.core.scheduler.load
    assert (load.accepted_tokens > 20) == bool(method) and load.preemptions > 0 and load.used_blocks == 0


@pytest.mark.parametrize("dtype", ["float32", slow("bfloat16")])
@pytest.mark.usefixtures("forked_engines")
def test_replicas_give_exactly_the_same_answers(drafts, single_worker, dtype):
    async def answer(llm, prompt, params):
        return [(each.outputs, each.prompt_logprobs) async for each in llm.generate(prompt, params)][-1]

    async def run(llm):
        for _ in range(2):
            assert await asyncio.gather(*map(answer, [llm] * len(PROMPTS), PROMPTS, PARAMS)) == single_worker[dtype]
        return [member.load for member in llm._frontend.cores.members]

    with AsyncLLM(with_small_cache(drafts / "target", dtype=dtype, data=2, **settings(drafts, "draft"))) as llm:
        loads = asyncio.run(run(llm))
    assert [load.accepted_tokens > 0 for load in loads] == [True, True] and sum(load.preemptions for load in loads) > 0


@pytest.mark.usefixtures("forked_engines")
def test_tied_embeddings_biases_and_int8_are_split_too(tmp_path):
    save_llama(tmp_path, tie_word_embeddings=True, attention_bias=True, mlp_bias=True)
    prompts = [random_prompt(length) for length in (1, 40)]
    expected = results(LLM(tmp_path, cache_memory="16MiB"), prompts, GREEDY)
    assert results(LLM(tmp_path, cache_memory="16MiB", tensor=2, pipeline=2), prompts, GREEDY) == expected
    # Each rank rounds its own columns, so only the likeliest token's probability can be compared.
    scored = GREEDY.changed(max_tokens=1, logprobs=0)
    both = [
        results(LLM(tmp_path, cache_memory="16MiB", quantization="int8", tensor=n), prompts, scored) for n in (1, 2)
    ]
    assert logprobs(both[1]) == pytest.approx(logprobs(both[0]), abs=0.3)


@pytest.mark.usefixtures("forked_engines")
@pytest.mark.slow
def test_the_triton_kernels_run_on_shards_and_stages(tiny):
    prompts, params = [random_prompt(length) for length in (3, 20)], GREEDY.changed(max_tokens=3)
    expected = results(LLM(tiny, cache_memory="1MiB"), prompts, params)
    knobs = {"backend": "triton", "max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 64}
    assert results(LLM(tiny, cache_memory="1MiB", tensor=2, pipeline=2, **knobs), prompts, params) == expected


@pytest.mark.usefixtures("forked_engines")
@pytest.mark.slow
def test_smollm2s_nine_heads_and_three_kv_heads_go_over_two_ranks():
    knobs = {"dtype": "float32", "cache_memory": "64MiB", "max_model_len": 256}
    chat = [{"role": "user", "content": "Hi"}]
    expected = LLM(SMOLLM2, **knobs).chat(chat, GREEDY, use_tqdm=False)[0].outputs
    llm = LLM(SMOLLM2, tensor=2, **knobs)
    assert llm.chat(chat, GREEDY, use_tqdm=False)[0].outputs == expected


@pytest.mark.usefixtures("real_workers")
@pytest.mark.slow
def test_a_rank_holds_only_its_share_of_the_weights(tmp_path):
    sizes = {"hidden_size": 768, "intermediate_size": 4096, "num_hidden_layers": 4, "vocab_size": 300}
    whole_bytes = sum(each.numel() * 4 for each in save_llama(tmp_path / "large", **sizes).parameters())
    save_llama(tmp_path / "small")

    def written_bytes(folder):
        llm = LLM(folder, tensor=2, cache_memory="1MiB", max_model_len=32, max_num_batched_tokens=8)
        llm.generate([5], GREEDY, use_tqdm=False)
        return [memory.rss - memory.shared for memory in (each.memory_info() for each in workers())]

    base = min(written_bytes(tmp_path / "small"))
    gc.collect()
    assert [(each - base) / whole_bytes for each in written_bytes(tmp_path / "large")] == pytest.approx(
        [0.5, 0.5], abs=0.15
    )


@pytest.mark.skipif(host.usable_cores() < 2 or host.cpu_quota(), reason="needs two cores of its own")
@pytest.mark.usefixtures("real_workers")
@pytest.mark.slow
def test_ranks_keep_to_their_own_cores(tiny):
    llm = LLM(tiny, cache_memory="16MiB", tensor=2)
    llm.generate([5], GREEDY, use_tqdm=False)
    first, second = ({frozenset(os.sched_getaffinity(thread.id)) for thread in each.threads()} for each in workers())
    assert len(first) == len(second) == 1 and not first.pop() & second.pop()


@pytest.mark.usefixtures("real_workers")
def test_a_dead_worker_is_an_error(tiny):
    llm = LLM(tiny, cache_memory="16MiB", tensor=2)
    workers()[1].kill()
    with pytest.raises(EngineError, match="killed by signal 9"):
        llm.generate([5], GREEDY, use_tqdm=False)


@pytest.mark.usefixtures("real_workers")
def test_a_start_has_a_time_limit(tiny):
    with pytest.raises(EngineError, match=r"workers 0, 1 did not arrive within parallel\.start_timeout, 10ms"):
        LLM(tiny, tensor=2, start_timeout="10ms")


@pytest.mark.usefixtures("forked_engines")
def test_a_refusal_reaches_the_caller_even_from_a_worker(tiny):
    with pytest.raises(ConfigError, match="can be split only 6 ways"):
        LLM(tiny, tensor=7)
    with pytest.raises(ConfigError, match="the model's is 1024"):
        LLM(tiny, pipeline=2, max_model_len=2000)
    with pytest.raises(ConfigError, match="AsyncLLM"):
        LLM(tiny, data=2)
