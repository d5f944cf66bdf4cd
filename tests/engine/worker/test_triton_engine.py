"""The whole engine on the Triton kernels, under the interpreter."""

import pytest
import torch

from support.models import last_logits, random_prompt, save_llama
from support.pretend_gpu import PretendGpu, faithful_interpreter
from tune.engine import ConfigError, EngineError, SamplingParams, StructuredOutputsParams
from tune.kernels.gpu import rowwise

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, about lanes that are masked

SHARED = random_prompt(32, seed=99)
PROMPTS = [random_prompt(14, 1), [*SHARED, 7], random_prompt(15, 2), [*SHARED, 8, 9]]
PARAMS = [
    SamplingParams(max_tokens=6, ignore_eos=True, seed=seed, **settings)
    for seed, settings in enumerate(
        [
            {"temperature": 0, "logprobs": 2, "prompt_logprobs": 1},
            {"top_k": 20, "top_p": 0.9, "repetition_penalty": 1.3},
            {"structured_outputs": StructuredOutputsParams(regex="([a-f]{3}[0-9] ){20}")},
            {"temperature": 2, "min_p": 0.01},
        ]
    )
]
# Five blocks take the first three prompts, and run out as they grow.
SMALL_CACHE = {"cache_memory": 5 * 16 * 2 * 2 * 32 * 4, "max_model_len": 80, "max_num_batched_tokens": 20}


def answers(llm):
    outputs = llm.generate(PROMPTS, PARAMS, use_tqdm=False)
    scores = [*outputs[0].prompt_logprobs[1:], *outputs[0].outputs[0].logprobs]
    logprobs = [entry.logprob for each in scores for _, entry in sorted(each.items())]
    return [output.outputs[0].token_ids for output in outputs], logprobs, outputs[-1].num_cached_tokens


def assert_as_the_reference(llm, expected):
    tokens, logprobs, cached = answers(llm)
    assert tokens == expected[0] and logprobs == pytest.approx(expected[1], abs=1e-4)
    assert cached > 0 and llm.core.scheduler.num_preemptions > 0


def test_it_gives_the_reference_s_tokens_through_chunking_cache_hits_and_preemption(make_llm):
    llm = make_llm(backend="triton", **SMALL_CACHE)
    assert llm.info.backend == "triton (the CPU)"
    assert_as_the_reference(llm, answers(make_llm(backend="reference")))


@pytest.mark.slow
def test_it_gives_the_same_tokens_with_replayed_graphs_and_two_steps_in_flight(make_llm):
    expected = answers(make_llm(backend="reference"))
    with PretendGpu().plugged_in() as gpu:
        llm = make_llm(max_num_seqs=4, dtype="float32", **SMALL_CACHE)
        assert (llm.info.backend, llm.core._executor.depth) == ("triton (Pretend GPU)", 2)
        gpu.replays = 0
        assert_as_the_reference(llm, expected)
        assert gpu.replays > 10


def test_the_reference_backend_runs_on_a_gpu_too(make_llm):
    expected = answers(make_llm())
    with PretendGpu().plugged_in():
        assert_as_the_reference(make_llm(backend="reference", device="cuda", dtype="float32", **SMALL_CACHE), expected)


def test_a_float32_checkpoint_runs_in_bfloat16_on_a_gpu_and_the_start_says_so(make_llm):
    with PretendGpu().plugged_in(), pytest.warns(UserWarning, match="float32 checkpoint runs in bfloat16"):
        assert make_llm(backend="reference", device="cuda", **SMALL_CACHE).info.dtype == "bfloat16"


def test_padding_writes_only_to_the_spare_block(make_llm):
    llm = make_llm(backend="triton", cache_memory=4 * 16 * 2 * 2 * 32 * 4, max_model_len=20)
    caches = llm.core._executor._runner.kv_cache.tensors
    for cache in caches:
        cache.fill_(torch.nan)
    assert last_logits(llm, random_prompt(9)).isfinite().all()
    for cache in caches:
        assert cache.isfinite().all(3).all(1).sum(1).tolist() == [9, 0, 0, 0, 16 - 9]


@pytest.mark.parametrize("quantization", ["none", "int8"])
@pytest.mark.slow
def test_deterministic_logits_are_identical_alone_and_in_a_chunked_batch(make_llm, quantization):
    knobs, prompt = {"dtype": "float16", "quantization": quantization}, random_prompt(21)
    scored = SamplingParams(max_tokens=2, temperature=0, logprobs=5)
    with faithful_interpreter():
        llm = make_llm(backend="triton", deterministic=True, max_num_batched_tokens=24, prefix_caching=False, **knobs)
        (alone,) = llm.generate(prompt, scored, use_tqdm=False)
        batched = llm.generate([random_prompt(13, 1), prompt], scored, use_tqdm=False)
        assert alone.outputs == batched[1].outputs
        got, expected = last_logits(llm, prompt), last_logits(make_llm(), prompt)
    assert (got - expected).norm() < (0.1 if quantization == "int8" else 0.01) * expected.norm()


@pytest.mark.slow
def test_torch_compile_changes_no_token_and_compiles_each_small_size_once(make_llm):
    llm, params = make_llm(backend="triton", compile=True), SamplingParams(temperature=0, max_tokens=4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 4  # for the warm-up's one token
    with torch.compiler.set_stance("fail_on_recompile"):
        (got,) = llm.generate(PROMPTS[1], params, use_tqdm=False)
    assert got.outputs == make_llm().generate(PROMPTS[1], params, use_tqdm=False)[0].outputs


def test_a_wrong_kernel_stops_the_start(make_llm, monkeypatch):
    monkeypatch.setattr(rowwise, "activate", lambda x, *_, **__: x[:, : x.shape[1] // 2])
    with PretendGpu().plugged_in(), pytest.raises(EngineError, match=r"self-check \(gated linear\).*=reference"):
        make_llm()


@pytest.mark.parametrize(
    ("knobs", "message"),
    [
        ({"dtype": "bfloat16"}, "interpreter is wrong in bfloat16"),
        ({"compile": True, "quantization": "int8"}, "int8 does not use"),
    ],
)
def test_what_it_cannot_do_is_refused(make_llm, knobs, message):
    with pytest.raises(ConfigError, match=message):
        make_llm(backend="triton", **knobs)


def test_a_head_size_without_a_kernel_points_to_the_reference_backend(make_llm, tmp_path):
    save_llama(tmp_path, head_dim=288)
    with pytest.raises(ConfigError, match=r"at most 256; got 288.*backend=reference"):
        make_llm(tmp_path, backend="triton")
