"""Every way in which transformers saves or loads a checkpoint gives its answer, or a refusal with the remedy."""

import json
import math
import os
import pickle
import shutil
import warnings
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.families import save_adapter, save_family, worst_of_prompts
from support.models import edit_json, save_llama
from tune.engine import ConfigError, SamplingParams, StructuredOutputsParams

HEAD = "lm_head.weight"


def error_against_transformers(make_llm, folder, **knobs):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    return worst_of_prompts(make_llm(folder, **knobs), model, lengths=(30,))


def clear_weights(folder):
    for file in folder.glob("model*"):
        file.unlink()


@pytest.mark.parametrize("stored", ["the embedding", "the head", "both, equal", "both, different"])
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "bloom", "gemma3"])
def test_a_tied_pair_loads_however_it_is_stored(make_llm, tmp_path, family, stored):
    model = save_family(tmp_path, family)
    tensors = {name: each.clone() for name, each in model.state_dict().items()}
    embedding = next(name for name, each in model.named_parameters() if each is model.get_input_embeddings().weight)
    tensors.pop({"the embedding": HEAD, "the head": embedding}.get(stored), None)
    if stored == "both, different":
        tensors[HEAD] = tensors[HEAD].flip(0)
    clear_weights(tmp_path)
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert error_against_transformers(make_llm, tmp_path) < 1e-3


@pytest.mark.parametrize("layout", ["one file", "older format", "shards", "float64"])
def test_torchs_own_files_load(make_llm, tmp_path, layout):
    model = save_llama(tmp_path, tie_word_embeddings=True)
    tensors = (model.double() if layout == "float64" else model).state_dict()
    clear_weights(tmp_path)
    if layout == "shards":
        files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files, "metadata": {}}))
        for file in set(files.values()):
            torch.save({name: each for name, each in tensors.items() if files[name] == file}, tmp_path / file)
    else:
        torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=layout != "older format")
    assert error_against_transformers(make_llm, tmp_path) < 1e-3


def test_a_pickle_runs_no_code(make_llm, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    save_llama(tmp_path)
    clear_weights(tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(MakesAFolder(), protocol=2))
    with pytest.raises(ConfigError, match="holds more than tensors"):
        make_llm(tmp_path)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gemma3 with vision"])
def test_a_checkpoint_in_transformers_own_layout_loads(make_llm, tmp_path, family):
    model = save_family(tmp_path, family)
    clear_weights(tmp_path)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert worst_of_prompts(make_llm(tmp_path), model, lengths=(30,)) < 1e-3


@pytest.mark.parametrize("named", [None, "newer.safetensors"])
def test_of_two_saves_in_one_folder_the_one_that_transformers_takes_counts(make_llm, tmp_path, named):
    save_llama(tmp_path, max_shard_size="300KB")
    save_llama(tmp_path / "other", initializer_range=0.1)
    shutil.move(tmp_path / "other/model.safetensors", tmp_path / (named or "model.safetensors"))
    edit_json(tmp_path / "config.json", transformers_weights=named)
    assert error_against_transformers(make_llm, tmp_path) < 1e-3


def test_a_variant_is_refused_with_the_way_to_load_it(make_llm, tmp_path):
    model = save_llama(tmp_path)
    clear_weights(tmp_path)
    model.save_pretrained(tmp_path, variant="fp16")
    with pytest.raises(ConfigError, match=r"To load model\.fp16\.safetensors, rename it"):
        make_llm(tmp_path)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_weight_that_is_not_finite_is_named_even_in_an_expert(make_llm, tmp_path, value):
    save_family(tmp_path, "qwen3_moe")
    name = "model.layers.2.mlp.experts.5.up_proj.weight"
    file = tmp_path / json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"][name]
    tensors = load_file(file)
    tensors[name][7, 7] = value
    save_file(tensors, file)
    with pytest.raises(ConfigError, match=f"{name} in .* holds NaN or infinity"):
        make_llm(tmp_path)


@pytest.mark.parametrize(("family", "name"), [("qwen2", "lm_head"), ("bert", "encoder.layer.0.output.dense")])
def test_finite_weights_that_overflow_their_dtype_fail_the_start(make_llm, tmp_path, family, name):
    model = save_family(tmp_path, family)
    model.get_submodule(name).weight.data *= 1e7
    clear_weights(tmp_path)
    model.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=r"not finite in float16; try a wider model\.dtype"):
        make_llm(tmp_path, dtype="float16")


def test_a_folder_with_only_a_sentencepiece_model_has_its_tokens_and_grammars(make_llm, sentencepiece_model):
    import sentencepiece

    text, own = "the fox says 🦊", sentencepiece.SentencePieceProcessor(str(sentencepiece_model / "tokenizer.model"))
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["lazy dog"]))
    (output,) = make_llm(sentencepiece_model).generate(text, params, use_tqdm=False)
    assert output.prompt_token_ids == own.encode(text, add_bos=True)
    assert output.outputs[0].text == "lazy dog"


def test_a_mistral_folder_does_not_go_to_mistral_common(make_llm, tmp_path, monkeypatch):
    save_family(tmp_path, "mistral")
    expected = AutoTokenizer.from_pretrained(tmp_path).encode("hello")
    (tmp_path / "tekken.json").write_text("{}")
    auto = transformers.models.auto.tokenization_auto
    monkeypatch.setitem(auto.TOKENIZER_MAPPING_NAMES, "mistral", "MistralCommonBackend")
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)
    with pytest.raises(Exception, match=r"ValidationMode|mistral.common"):  # so transformers takes it to be installed
        AutoTokenizer.from_pretrained(tmp_path)
    assert make_llm(tmp_path).get_tokenizer().encode("hello") == expected


@pytest.fixture
def base(tmp_path):
    save_llama(tmp_path / "base")
    return AutoModelForCausalLM.from_pretrained(tmp_path / "base")


def test_an_adapter_of_another_model_is_served_with_both_names(make_llm, base):
    save_adapter("adapter", base, seed=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "The adapter")
        make_llm("./base", adapters={"sql": "./adapter"})
    edit_json(Path("adapter/adapter_config.json"), base_model_name_or_path="owner/other")
    with pytest.warns(UserWarning, match=r"adapter sql was trained on 'owner/other', and is served on '\./base'"):
        make_llm("./base", adapters={"sql": "./adapter"})


def test_an_adapter_as_the_model_or_with_whole_modules_is_told_what_to_do(make_llm, base):
    save_adapter("adapter", base, seed=0, modules_to_save=["lm_head"])
    with pytest.raises(ConfigError, match=r"is a LoRA adapter.*tune up .*/base 'lora.adapters=\{NAME: ./adapter\}'"):
        make_llm("./adapter")
    with pytest.raises(ConfigError, match=r"modules_to_save is \['lm_head'\].*merge_and_unload"):
        make_llm("./base", adapters={"sql": "./adapter"})
