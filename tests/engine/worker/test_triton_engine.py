"""The whole engine on the Triton kernels, under the interpreter."""

import pytest
import torch

from support.gguf_files import SPLIT, unpack_samples
from support.marks import slow
from support.models import last_logits, random_prompt, save_llama
from support.pretend_gpu import PretendGpu, faithful_interpreter
from support.quantized_checkpoints import SIZES, group, relative_error, save_compressed
from tune.engine import ConfigError, EngineError, SamplingParams, StructuredOutputsParams
from tune.engine.config.schema import DeviceConfig
from tune.engine.worker.start import gpu_start, startup
from tune.engine.worker.start.backends import create_backend
from tune.kernels.gpu import selfcheck
from tune.kernels.gpu.attention import paging
from tune.kernels.gpu.tokenwise import rowwise
from tune.kernels.gpu.weights import packing
from tune.kernels.quantized.format import Q4_K
from tune.kernels.reference import backend as reference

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
    caches = llm.core._executor._runner.kv_cache.caches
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


def assert_logits_as_the_reference(make_llm, monkeypatch, *model, **knobs):
    """Triton does not round activations to int8, so here the reference does not either."""
    monkeypatch.setattr(reference, "_round_in_groups", lambda x, *_, **__: x)
    knobs |= {"dtype": "float32", "max_model_len": 32, "max_num_batched_tokens": 32}
    got, expected = (
        last_logits(make_llm(*model, backend=backend, **knobs), random_prompt(7)) for backend in ("triton", "reference")
    )
    assert relative_error(got, expected) < 1e-4


@pytest.mark.parametrize("quantization", ["fp8", slow("int8"), slow("int4")])
def test_weights_that_are_quantized_at_load_give_the_reference_s_logits(make_llm, monkeypatch, quantization):
    assert_logits_as_the_reference(make_llm, monkeypatch, quantization=quantization)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The GGUF's")
def test_a_q4_k_m_gguf_with_experts_gives_the_reference_s_logits(make_llm, monkeypatch, tmp_path):
    unpack_samples(tmp_path)
    assert_logits_as_the_reference(make_llm, monkeypatch, tmp_path / SPLIT.format(1))


@pytest.mark.slow
def test_a_compressed_tensors_checkpoint_gives_the_reference_s_logits(make_llm, monkeypatch, tmp_path):
    groups = [group("W4A16_ASYM", r"re:.*(q|k|gate)_proj", group_size=32), group("NVFP4", r"re:.*(up|down)_proj")]
    save_compressed(tmp_path, groups, **SIZES)
    assert_logits_as_the_reference(make_llm, monkeypatch, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "errors"), [((8, 6), (0, 0.01)), ((8, 9), (0.01, 0.3))])
def test_activations_are_rounded_to_fp8_from_compute_capability_8_9_on(make_llm, monkeypatch, capability, errors):
    monkeypatch.setattr(gpu_start, "check_kernels", lambda *_: None)  # these two only save time
    monkeypatch.setattr(startup, "profile_run", lambda *_: None)
    expected = last_logits(make_llm(backend="reference", quantization="fp8", dtype="float16"), PROMPTS[0])
    with PretendGpu(capability=capability).plugged_in():
        got = last_logits(make_llm(quantization="fp8", dtype="float16", enforce_eager=True), PROMPTS[0])
    assert errors[0] < relative_error(got, expected) < errors[1]


@pytest.mark.slow
def test_torch_compile_changes_no_token_and_compiles_each_small_size_once(make_llm):
    llm, params = make_llm(backend="triton", compile=True), SamplingParams(temperature=0, max_tokens=4)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 4  # for the warm-up's one token
    with torch.compiler.set_stance("fail_on_recompile"):
        (got,) = llm.generate(PROMPTS[1], params, use_tqdm=False)
    assert got.outputs == make_llm().generate(PROMPTS[1], params, use_tqdm=False)[0].outputs


def test_torch_compile_says_that_it_leaves_a_checkpoint_s_quantized_matrices_alone(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # its import takes seconds
    settings = DeviceConfig(backend="triton", compile=True)
    for formats, count in [((), 0), ({Q4_K}, 1)]:
        create_backend(settings, torch.float32, notes := [], formats)
        assert sum("only the matrices that this checkpoint leaves unquantized" in note for note in notes) == count


def test_a_wrong_kernel_stops_the_start(make_llm, monkeypatch):
    monkeypatch.setattr(rowwise, "activate", lambda x, *_, **__: x[:, : x.shape[1] // 2])
    with PretendGpu().plugged_in(), pytest.raises(EngineError, match=r"self-check \(gated linear\).*=reference"):
        make_llm()


@pytest.mark.slow
def test_the_self_check_covers_the_formats_of_the_weights_and_of_the_cache(make_llm, monkeypatch):
    monkeypatch.setattr(selfcheck, "_STEPS", ((3, 0), (1, 21)))  # to save time
    code_words, rope_and_cache = packing._code_words, paging.rope_and_cache

    def forgets_an_int8_cache(qkv, rope, cache, *more):
        q = rope_and_cache(qkv, rope, cache, *more)
        if cache.dtype == torch.int8:
            cache.zero_()
        return q

    monkeypatch.setattr(paging, "rope_and_cache", forgets_an_int8_cache)
    monkeypatch.setattr(packing, "_code_words", lambda codes, bits, size: code_words(codes, bits, size) * (bits != 2))
    wrong = r"self-check \(attention, Q6_K embed, Q6_K linear, Q6_K logits\)"
    with PretendGpu().plugged_in(), pytest.raises(EngineError, match=wrong):
        make_llm(quantization="int4", kv_cache_dtype="int8", dtype="float16")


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
    save_llama(tmp_path, head_dim=544)
    with pytest.raises(ConfigError, match=r"at most 512; got 544.*backend=reference"):
        make_llm(tmp_path, backend="triton")
