"""Multi-token prediction: what a checkpoint's own layers draft, in every kind of model that has them."""

import functools
import json
import re
import shutil

import pytest
import torch

from support.drafts import watch_drafts
from support.marks import slow
from support.mixed import results
from support.models import random_prompt
from support.mtp import MTP_FAMILIES, WIDTH, MtpCheckpoint, change_config, settings, watch_logits, write_tensors
from support.pretend_gpu import PretendGpu
from tune.engine import ConfigError, SamplingParams
from tune.engine.config.keywords import speculative_from_vllm
from tune.engine.config.schema import EngineConfig
from tune.engine.models.drafts import files
from tune.engine.models.footprint import Footprint
from tune.engine.models.loading import hub

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
SHARED = random_prompt(41, 9)
QUICK = ("qwen3_5", "deepseek_v3")
ALL = [family if family in QUICK else slow(family) for family in MTP_FAMILIES]
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
FP8_BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return functools.cache(lambda family: MtpCheckpoint(tmp_path_factory.mktemp("mtp"), family))


def worst_error(checkpoint, seen):
    return max((logits - checkpoint.draft_logits(tokens, drafts)).abs().max() for tokens, drafts, logits in seen)


def answers(llm, prompts, params=GREEDY):
    return [each.outputs[0].token_ids for each in llm.generate(prompts, params, use_tqdm=False)]


def footprint_of(model, **sections):
    config = EngineConfig.model_validate({"model": model, "speculative": {"method": "mtp"}} | sections)
    folder = hub.locate(config.model, weights=False)
    spec = hub.model_spec(config.model, folder)
    return Footprint.of_workers(config, spec, files.read(config, spec, folder, weights=False))[-1]


@pytest.mark.parametrize("family", ALL)
def test_draft_logits_are_those_of_plain_torch(make_llm, checkpoints, family):
    """Through chunks, a batch, and a prefix hit. A hybrid's hit ends at a snapshot, in the middle of a block."""
    checkpoint = checkpoints(family)
    llm = make_llm(checkpoint.folder, max_num_batched_tokens=20, **settings(num_speculative_tokens=3))
    seen = watch_logits(llm)
    answers(llm, [SHARED, [5]])
    (hit,) = llm.generate([*SHARED, 3, 4], GREEDY.changed(max_tokens=4), use_tqdm=False)
    assert hit.num_cached_tokens == (40 if llm.info.groups.state else 16)
    assert max(len(drafts) for _, drafts, _ in seen) == 3
    assert worst_error(checkpoint, seen) < 2e-3


@pytest.mark.parametrize("family", [slow(family) for family in MTP_FAMILIES])
@pytest.mark.parametrize("knobs", [{}, {"adaptive": True}], ids=["fixed", "adaptive"])
def test_the_answers_are_those_without_drafts(make_llm, checkpoints, family, knobs):
    folder = checkpoints(family).folder
    llm = make_llm(folder, async_scheduling=True, max_num_batched_tokens=23, **settings(**knobs))
    assert results(llm) == results(llm) == results(make_llm(folder))
    assert knobs or llm.core.scheduler.num_draft_tokens > 100


@pytest.mark.parametrize("family", ["qwen3_5", slow("deepseek_v3")])
def test_layers_that_compute_what_the_model_does_have_every_draft_accepted(make_llm, checkpoints, tmp_path, family):
    """No sublayer adds anything, so the model reads only the last token. The projection passes just that on."""
    checkpoint = checkpoints(family)
    token_norm, _, projection, final_norm, _ = checkpoint.names
    tensors = {
        name: 0 * tensor if re.search(r"\.(o|out|down)_proj", name) else tensor
        for name, tensor in checkpoint.tensors.items()
    }
    tensors[f"{token_norm}.weight"] = torch.full((WIDTH,), 0.5)
    tensors[f"{projection}.weight"] = torch.eye(WIDTH, 2 * WIDTH)
    (model_norm,) = (name for name in tensors if name.endswith("model.norm.weight"))
    tensors[f"{final_norm}.weight"] = tensors[model_norm].clone()
    folder = shutil.copytree(checkpoint.folder, tmp_path / "copy")
    write_tensors(folder, tensors)
    params = SamplingParams(seed=1, max_tokens=21, ignore_eos=True)
    llm = make_llm(folder, **settings())
    (answer,) = answers(llm, [SHARED], params)
    assert [answer] == answers(make_llm(folder), [SHARED], params) and len(set(answer)) > 10
    assert (llm.core.scheduler.num_drafts, llm.core.scheduler.num_accepted_tokens) == (4, 16)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5_moe", "deepseek_v3"])
@pytest.mark.parametrize("parallel", [{"tensor": 2}, {"pipeline": 2}], ids=["tensor", "pipeline"])
def test_workers_draft_what_one_does(make_llm, checkpoints, family, parallel):
    checkpoint = checkpoints(family)
    llm = make_llm(checkpoint.folder, **parallel, **settings())
    seen = watch_drafts(llm)
    assert answers(llm, [SHARED, [5]]) == answers(make_llm(checkpoint.folder), [SHARED, [5]])
    assert len(seen) > 3
    for tokens, drafts in seen:
        assert checkpoint.draft_logits(tokens, drafts).argmax(1).tolist() == drafts


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("family", QUICK)
def test_the_triton_kernels_draft_the_same(make_llm, checkpoints, monkeypatch, family):
    monkeypatch.setattr("tune.engine.worker.start.gpu_start.check_kernels", lambda *_: None)  # these two only save time
    monkeypatch.setattr("tune.engine.worker.start.startup.profile_run", lambda *_: None)
    checkpoint = checkpoints(family)
    with PretendGpu().plugged_in():
        llm = make_llm(checkpoint.folder, dtype="float32", max_num_batched_tokens=4, **settings())
        seen = watch_logits(llm)
        answers(llm, [[5, 6]], GREEDY.changed(max_tokens=4))
    assert worst_error(checkpoint, seen) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize("family", QUICK)
@pytest.mark.parametrize("is_wide", [False, True], ids=["all", "but mtp"])
def test_a_checkpoint_in_fp8_blocks_drafts_as_its_dequantized_copy(make_llm, checkpoints, tmp_path, family, is_wide):
    checkpoint = checkpoints(family)
    quantized = dict(checkpoint.tensors)
    rounded = dict(checkpoint.tensors)
    for name, tensor in checkpoint.tensors.items():
        is_kept = is_wide and name.startswith(checkpoint.prefix)
        if re.search(r"\.(q|q_b|k|v|o|gate|up|down)_proj\.weight", name) and not is_kept:
            quantized[name] = (tensor * 64).to(torch.float8_e4m3fn)
            quantized[f"{name}_scale_inv"] = torch.full([-(-size // 128) for size in tensor.shape], 1 / 64)
            rounded[name] = quantized[name].float() / 64
    firsts = []
    for name, tensors in (("quantized", quantized), ("rounded", rounded)):
        folder = shutil.copytree(checkpoint.folder, tmp_path / name)
        write_tensors(folder, tensors)
        if tensors is quantized:
            change_config(folder, quantization_config=FP8_BLOCKS)
        llm = make_llm(folder, **settings())
        seen = watch_logits(llm)
        answers(llm, [SHARED])
        firsts.append(seen[0][2][0])
    assert torch.cosine_similarity(*firsts, dim=0) > 0.98  # activations may be rounded too


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_the_layers_are_quantized_at_load_with_the_model(make_llm, checkpoints, quantization):
    folder = checkpoints("qwen3_5").folder
    expected = answers(make_llm(folder, quantization=quantization), [SHARED])
    for _ in range(2):  # int4 is then read from the disk, where the model's matrices are too
        assert answers(make_llm(folder, quantization=quantization, **settings()), [SHARED]) == expected
    wide_bytes = footprint_of({"name": str(folder)}).draft_bytes
    assert footprint_of({"name": str(folder), "quantization": quantization}).draft_bytes < wide_bytes / 3


@pytest.mark.parametrize("family", ALL)
def test_a_config_alone_gives_the_size_and_runs_with_random_weights(make_llm, checkpoints, family):
    checkpoint = checkpoints(family)
    config = json.loads((checkpoint.folder / "config.json").read_text())
    own = [
        tensor
        for name, tensor in checkpoint.tensors.items()
        if name.startswith(checkpoint.prefix) and not re.search(r"embed_tokens|\.head\.|correction_bias", name)
    ]
    footprint = footprint_of({"name": "tiny", "config": config, "load_format": "dummy"})
    assert footprint.draft.parameters == sum(tensor.numel() for tensor in own)
    assert footprint.draft_bytes == pytest.approx(4 * footprint.draft.parameters, rel=0.02)
    llm = make_llm("tiny", config=config, load_format="dummy", **settings())
    answers(llm, [[5]])
    assert llm.core.scheduler.num_drafts > 0


def test_a_plan_counts_layers_that_a_quantized_config_leaves_wide(checkpoints):
    config = json.loads((checkpoints("qwen3_5").folder / "config.json").read_text())

    def draft_bytes(**changes):
        return footprint_of({"name": "tiny", "config": config | changes, "load_format": "dummy"}).draft_bytes

    assert draft_bytes(quantization_config=NVFP4 | {"ignore": ["mtp*"]}) == draft_bytes()
    assert draft_bytes(quantization_config=NVFP4 | {"ignore": ["lm_head"]}) < draft_bytes() / 2


def test_a_model_without_such_layers_is_refused(make_llm, checkpoints, tmp_path):
    with pytest.raises(ConfigError, match="has none that can be used: its model_type is llama"):
        make_llm(**settings())
    checkpoint = checkpoints("qwen3_5")
    folder = shutil.copytree(checkpoint.folder, tmp_path / "copy")
    write_tensors(folder, {name: each for name, each in checkpoint.tensors.items() if not name.startswith("mtp.")})
    with pytest.raises(ConfigError, match=r"its checkpoint lacks mtp\.fc\.weight"):
        make_llm(folder, **settings())
    change_config(folder, mtp_num_hidden_layers=0)
    with pytest.raises(ConfigError, match="its mtp_num_hidden_layers is 0"):
        footprint_of({"name": str(folder)})


@pytest.mark.parametrize("method", ["mtp", "deepseek_mtp", "qwen3_next_mtp", "glm4_moe_mtp"])
def test_vllm_s_names_for_the_method_are_understood(method):
    given = {"method": method, "num_speculative_tokens": 2}
    assert speculative_from_vllm(given) == {"method": "mtp", "num_speculative_tokens": 2}
