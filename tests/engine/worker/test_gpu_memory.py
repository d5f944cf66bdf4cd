"""Llama 8B's memory and transfers, on a pretend GPU whose tensors have sizes and no values."""

import pytest

from support.compile_kernels import LLAMA8B, serve
from support.pretend_gpu import GIB, PretendGpu
from tune.engine.config.cache_memory import cache_bytes_on_gpu
from tune.engine.config.schema import EngineConfig
from tune.engine.errors import NotEnoughMemory
from tune.engine.launch.builder import build_core
from tune.engine.protocol import GpuMemory, NewRequest
from tune.engine.worker.batch import padded
from tune.kernels.device import CPU
from tune.kernels.gpu.backend import TritonBackend
from tune.kernels.interface import MAX_PADDING
from tune.tuner.deploy.plan.layout import Layout
from tune.tuner.recipe import files

TWO_LAYERS = LLAMA8B | {"num_hidden_layers": 2}  # 2.8 GiB


def start(config=TWO_LAYERS, **knobs):
    knobs = {"load_format": "dummy", "config": config, "max_num_seqs": 256, "max_num_batched_tokens": 2048} | knobs
    return build_core(EngineConfig.of("none", knobs), None, lambda _: None)


@pytest.mark.parametrize(("memory", "gib"), [("auto", 63 - 20), ("50%", 40 - 20), ("7GiB", 7)])
def test_a_share_covers_the_whole_engine_and_a_size_only_the_cache(memory, gib):
    assert cache_bytes_on_gpu(memory, GpuMemory(0, 80 * GIB, 70 * GIB, 20 * GIB)) == pytest.approx(gib * GIB, abs=2)


@pytest.mark.slow
def test_llama8b_fills_its_share_and_no_more_and_the_plan_predicts_its_cache():
    recipe = files.load(["llama8b", "model.load_format=dummy"]).recipe
    with PretendGpu("meta", 80 * GIB).plugged_in() as gpu:
        plan = Layout.of(recipe, None)
        core = build_core(recipe.engine, None, lambda _: None)
        serve(core)
        assert 71 * GIB < gpu.held_bytes <= 72 * GIB
    assert core.info.max_model_len == 131072
    assert plan.cache.size_bytes == pytest.approx(core.info.cache_bytes, rel=0.02)


@pytest.mark.slow
def test_with_the_whole_card_the_largest_steps_still_fit():
    with PretendGpu("meta", 6 * GIB).plugged_in() as gpu:
        core = start(cache_memory="100%")
        serve(core)
        assert gpu.held_bytes > 5.5 * GIB


@pytest.mark.parametrize(
    ("gib", "knobs", "message"),
    [
        (2, {}, "weights need 2.8 GiB.*model.quantization=int8"),
        (1.5, {"quantization": "int8"}, "while loading the weights. Use a smaller model"),
        (4, {"max_num_batched_tokens": 65536}, r"largest step.*max_num_batched_tokens \(now 65536\)"),
        (4, {"max_num_seqs": 2048}, r"largest step.*max_num_seqs \(now 2048\)"),
        (8, {"cache_memory": "40%"}, "gives the engine 3.2 GiB.*Raise cache.memory"),
        (8, {"cache_memory": "6GiB"}, "has only 8.0 GiB free. Lower cache.memory"),
    ],
)
def test_running_out_of_memory_says_which_knob_to_change(gib, knobs, message):
    with PretendGpu("meta", int(gib * GIB)).plugged_in(), pytest.raises(NotEnoughMemory, match=message):
        start(**knobs)


@pytest.mark.slow
def test_beside_another_program_auto_shrinks_and_a_stated_share_is_refused():
    with PretendGpu("meta", 16 * GIB, others_bytes=8 * GIB).plugged_in():
        with pytest.raises(NotEnoughMemory, match="stop what else runs there"):
            start(cache_memory="60%", enforce_eager=True)
        info = start(enforce_eager=True).info
    assert info.cache_bytes + info.gpu.beside_cache_bytes == pytest.approx(7.2 * GIB, rel=0.01)


def test_a_step_is_one_upload_one_replay_and_one_wait_whatever_the_context():
    with PretendGpu("meta").plugged_in() as gpu:
        core = start()
        for index in range(100):
            core.handle(NewRequest(str(index), [index] * (index + 1 if index else 60_000), 100))
        while len(core.step()) < 100:
            pass
        gpu.uploads, gpu.waits, gpu.replays = [], [], 0
        for _ in range(20):
            core.step()
    assert (len(gpu.uploads), gpu.replays, gpu.waits) == (20, 20, ["an event"] * 20)
    assert max(gpu.uploads) - min(gpu.uploads) <= 8 * 100
    # Three int32 arrays for 2048 tokens take 24 KiB, and sampling about 9. The block tables would take 8 MB.
    assert max(gpu.uploads) < 40_000


@pytest.mark.parametrize("most", [1, 3, 20, 512, 1000, 1030, 8192])
def test_a_step_is_padded_to_the_next_graph_and_never_by_much(most):
    capture_sizes = TritonBackend(None, CPU, 1).capture_sizes(most)
    assert (
        capture_sizes == sorted(set(capture_sizes))
        and capture_sizes[-1] == min(most, 1024)
        and len(capture_sizes) <= 32
    )
    for count in range(1, most + 1):
        rows = padded(count, capture_sizes)
        assert rows == min((size for size in capture_sizes if size >= count), default=count)
        assert rows - count < min(max(8, count / 4), MAX_PADDING)
