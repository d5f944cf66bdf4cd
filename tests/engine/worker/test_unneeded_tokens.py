"""Once a token is in every layer's cache, the model goes on with it only if its final state is read."""

import pytest
import torch

from support.families import GENERATORS, save_family
from support.models import random_prompt
from tune.engine import LLM, SamplingParams
from tune.kernels.cpu.backend import NativeBackend
from tune.kernels.cpu.recording import Recording

QUICK = ["gemma4, small", "qwen3_5_moe"]
CASES = [pytest.param(name, True, marks=[] if name in QUICK else pytest.mark.slow) for name in GENERATORS]
GREEDY = {"temperature": 0, "max_tokens": 3, "logprobs": 2, "ignore_eos": True}


def engine(folder, family, eager=True):
    save_family(folder, family)
    return LLM(str(folder), cache_memory="16MiB", enforce_eager=eager, prefix_caching=False, max_num_batched_tokens=32)


@pytest.mark.parametrize(("family", "eager"), [*CASES, *((name, False) for name in QUICK)])
def test_what_a_skipped_row_holds_changes_no_answer(tmp_path, monkeypatch, family, eager):
    def answers(**more):
        outputs = llm.generate(prompts, SamplingParams(**GREEDY, **more), use_tqdm=False)
        return [output.outputs[0].logprobs for output in outputs]

    def poisoned_output(self, width, dtype=torch.float32):
        return torch.full((self.rows, width), torch.nan).to(dtype)

    llm = engine(tmp_path / "plain", family, eager)
    prompts = [random_prompt(length, seed=length) for length in (70, 5, 1, 20)]
    with_all_rows = answers(prompt_logprobs=0)
    monkeypatch.setattr(Recording, "output", poisoned_output)
    llm = engine(tmp_path / "poisoned", family, eager)
    assert answers() == with_all_rows


def test_layers_that_share_a_cache_run_only_for_the_last_token_of_a_prompt(tmp_path, monkeypatch):
    def counted(self, q, cache, batch, *rest):
        rows.append(len(q) if batch.needed is None else int(batch.needed.sum()))
        return attention(self, q, cache, batch, *rest)

    llm = engine(tmp_path, "gemma4, small")
    settings = GENERATORS["gemma4, small"][1]
    shared = settings["num_kv_shared_layers"]
    earlier = settings["num_hidden_layers"] - shared - 1  # than the last that writes a cache
    attention = NativeBackend.attention
    rows = []
    monkeypatch.setattr(NativeBackend, "attention", counted)
    llm.generate(random_prompt(40), SamplingParams(max_tokens=1), use_tqdm=False)
    assert rows == [32] * earlier + [0] * (1 + shared) + [8] * earlier + [1] * (1 + shared)
