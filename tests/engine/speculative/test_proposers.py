"""What each proposer drafts, and which files are refused."""

import json
import shutil

import pytest
import torch
from transformers import LlamaForCausalLM

from support.drafts import METHODS, expected_drafts, settings, tensors_of, watch_drafts
from support.fake_model import FAKE_INFO
from support.models import random_prompt, save_llama
from tune.engine import ConfigError, SamplingParams
from tune.engine.core.request import Request, ServiceOrder
from tune.engine.core.speculation import DraftRequest
from tune.engine.protocol import NewRequest
from tune.engine.speculative.ngram import NgramProposer

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
SHARED = random_prompt(40, 9)


@pytest.mark.parametrize("layout", [name for name in METHODS if name != "draft"])
def test_heads_draft_what_plain_torch_computes(make_llm, drafts, layout):
    """Through chunks, a batch, and a prefix hit whose next token differs."""
    target, tensors = LlamaForCausalLM.from_pretrained(drafts / "target"), tensors_of(drafts / layout)
    llm = make_llm(drafts / "target", max_num_batched_tokens=20, **settings(drafts, layout))
    seen = watch_drafts(llm)
    llm.generate([SHARED, [5], random_prompt(14)], GREEDY, use_tqdm=False)
    (hit,) = llm.generate([*SHARED[:32], 3, 4], GREEDY, use_tqdm=False)
    assert hit.num_cached_tokens == (16 if METHODS[layout] == "eagle" else 32)
    assert len(seen) > 15 and max(len(drafted) for _, drafted in seen) == (3 if layout == "medusa" else 4)
    for tokens, drafted in seen:
        assert drafted == expected_drafts(target, tensors, tokens, len(drafted))


@pytest.mark.slow
def test_heads_go_on_from_accepted_drafts(make_llm, drafts):
    target, tensors = LlamaForCausalLM.from_pretrained(drafts / "target"), tensors_of(drafts / "eagle3")
    llm = make_llm(drafts / "target", **settings(drafts, "eagle3"))
    seen = watch_drafts(llm)
    # Random heads are right only if little else is allowed, so each prompt may answer just with its own drafts.
    prompts = [random_prompt(5, seed) for seed in range(8)]
    llm.generate(prompts, GREEDY, use_tqdm=False)
    params = [GREEDY.changed(max_tokens=30, allowed_token_ids=drafted[:2]) for _, drafted in seen[:16]]
    llm.generate([tokens for tokens, _ in seen[:16]], params, use_tqdm=False)
    assert llm.core.scheduler.num_accepted_tokens > 0
    for tokens, drafted in seen:
        assert drafted == expected_drafts(target, tensors, tokens, len(drafted))


@torch.no_grad()
def test_a_draft_model_drafts_its_own_answer_and_keeps_its_own_prefixes(make_llm, drafts):
    small = LlamaForCausalLM.from_pretrained(drafts / "draft")
    llm = make_llm(drafts / "target", max_num_batched_tokens=20, **settings(drafts, "draft"))
    seen = watch_drafts(llm)
    drafter = llm.core._speculation.proposer._drafter
    draft = drafter.draft
    counts = []  # the tokens in the first round of each call

    def counting_draft(rounds):
        counts.append(sum(len(chunk.token_ids) for chunk in rounds[0].chunks))
        return draft(rounds)

    drafter.draft = counting_draft
    llm.generate([SHARED, [5]], GREEDY.changed(max_tokens=20), use_tqdm=False)
    assert max(counts) == 20 and any(not drafted for _, drafted in seen)  # it caught up in several steps
    for tokens, drafted in seen:
        assert small(torch.tensor([tokens + drafted])).logits[0, len(tokens) - 1 : -1].argmax(1).tolist() == drafted
    for cached in (32, 0):
        counts.clear()
        llm.generate(SHARED, GREEDY, use_tqdm=False)
        assert counts[0] == min(41 - cached, 20)
        llm.reset_prefix_cache()
    counts.clear()
    llm.generate(random_prompt(60), GREEDY.changed(max_tokens=2), use_tqdm=False)
    assert counts == []


def ngram(tokens, shortest=2, longest=4):
    proposer, request = (
        NgramProposer(shortest, longest),
        Request(NewRequest("a", tokens, 99), ServiceOrder(0, 0, 0), FAKE_INFO),
    )
    return proposer.propose([DraftRequest(request, None, 4)])[0] if proposer.offer(request) else None


def test_an_ngram_takes_the_longest_match_and_of_those_the_latest():
    assert ngram([1, 2, 3, 10, 11, 12, 13, 2, 3, 20, 1, 2, 3]) == [10, 11, 12, 13]
    assert ngram([2, 3, 10, 0, 2, 3, 20, 21, 22, 23, 2, 3]) == [20, 21, 22, 23]
    assert ngram([1, 2, 3, 10, 11, 12, 13, 2, 3, 20, 1, 2, 3], longest=2) == [20, 1, 2, 3]
    assert ngram([7, 8, 9, 7, 8]) == [9, 7, 8, 9]
    assert (ngram([3, 10, 4, 3]), ngram([3, 10, 4, 3], shortest=1), ngram([3])) == (None, [10, 4, 3, 10], None)


def test_an_ngram_step_reads_no_more_tokens_in_a_long_context():
    class Counted(list):
        reads = 0

        def __getitem__(self, at):
            found = super().__getitem__(at)
            self.reads += len(found) if isinstance(found, list) else 1
            return found

    reads = []
    for length in (2000, 50_000):
        proposer, request = NgramProposer(2, 4), Request(NewRequest("a", [0], 10**6), ServiceOrder(0, 0, 0), FAKE_INFO)
        request.tokens, each = Counted(range(length)), []
        for step in range(60):
            request.tokens.append(step)
            before, offer = request.tokens.reads, proposer.offer(request)
            each.append(request.tokens.reads - before)
        assert offer and max(each) < 10_000
        reads.append(each[-1])
    assert reads[0] == reads[1] < 100


@pytest.mark.parametrize(
    ("layout", "changes", "message"),
    [
        ("draft", {"vocab_size": 301}, "vocab_size of 301 and the model 300"),
        ("eagle", {"hidden_size": 64}, "hidden_size of 64 and the model 96"),
        ("eagle", {"head_dim": 32}, r"as eagle: the weight layers.0.self_attn.q_proj.weight has shape \(96, 96\)"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 9]}, r"layers \[1, 2, 9\], and the model has 6"),
        ("eagle-two-layers", {"num_hidden_layers": 1}, "does not use: layers.1"),
        ("medusa", {"vocab_size": 299}, "vocab_size of 299"),
        ("medusa", {"tune_heads_version": 2}, "format version 2; upgrade tune"),
    ],
)
def test_files_for_another_model_are_refused(make_llm, drafts, tmp_path, layout, changes, message):
    config = shutil.copytree(drafts / layout, tmp_path / layout) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ConfigError, match=message):
        make_llm(drafts / "target", **settings(tmp_path, layout))


def test_heads_without_sizes_in_their_config_are_refused_by_their_weights(make_llm, drafts, tmp_path):
    save_llama(tmp_path / "narrow", hidden_size=64, num_attention_heads=4)
    with pytest.raises(ConfigError, match=r"shape \(96, 96\)"):
        make_llm(tmp_path / "narrow", **settings(drafts, "medusa-original"))


def test_a_draft_model_with_other_tokens_is_refused(make_llm, drafts, tmp_path):
    file = shutil.copytree(drafts / "draft", tmp_path / "draft") / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(ConfigError, match="another vocabulary"):
        make_llm(drafts / "target", **settings(tmp_path, "draft"))


def test_a_file_in_torch_s_format_runs_no_code(make_llm, drafts, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(
        {"0.1.weight": Trap()}, shutil.copytree(drafts / "medusa-original", tmp_path / "medusa") / "medusa_lm_head.pt"
    )
    with pytest.raises(ConfigError, match="more than tensors"):
        make_llm(drafts / "target", **settings(tmp_path, "medusa"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"method": "eagle3"}, "eagle needs speculative.model"),
        ({"num_speculative_tokens": 2}, "method is missing"),
        ({"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 4}, "above prompt_lookup_max"),
        ({"method": "ngram", "num_speculative_tokens": 0}, "greater than or equal to 1"),
        ({"model": "./nowhere"}, "speculative.model: there is no folder"),
        ({"method": "medusa", "model": "eagle"}, "is speculative.method right"),
        ({"method": "eagle", "model": "draft"}, "as eagle: .* lacks the weight fc.weight"),
    ],
)
def test_inconsistent_settings_are_refused(make_llm, drafts, monkeypatch, given, message):
    monkeypatch.chdir(drafts)
    with pytest.raises(ConfigError, match=message):
        make_llm(drafts / "target", speculative_config=given)


def test_heads_keep_their_sizes_apart_or_are_refused_without_them(make_llm, drafts, tmp_path):
    file = shutil.copytree(drafts / "eagle3-layers", tmp_path / "eagle3") / "config.json"
    layer = json.loads(file.read_text())
    outer = {"draft_vocab_size": layer.pop("draft_vocab_size"), "speculators_model_type": "eagle3"}
    file.write_text(json.dumps(outer | {"transformer_layer_config": layer, "target_hidden_size": None}))
    llm = make_llm(drafts / "target", **settings(tmp_path, "eagle3"))
    seen = watch_drafts(llm)
    llm.generate(SHARED, GREEDY, use_tqdm=False)
    target, (tokens, drafted) = LlamaForCausalLM.from_pretrained(drafts / "target"), seen[0]
    assert drafted == expected_drafts(target, tensors_of(file.parent), tokens, 4)

    file.write_text(json.dumps(outer))
    with pytest.raises(ConfigError, match="needs a positive num_hidden_layers"):
        make_llm(drafts / "target", **settings(tmp_path, "eagle3"))
