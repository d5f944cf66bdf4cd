"""`model.overrides` changes the model as an edit of its config.json would."""

import shutil
import warnings

import pytest
import torch
import transformers

from support.families import ORIGINAL, save_family, worst_of_prompts
from support.models import last_logits, random_prompt
from tune.engine import ConfigError, SamplingParams
from tune.engine.config.model import ModelConfig
from tune.engine.models.loading import hub

LINEAR = {"rope_type": "linear", "factor": 2.0}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": ORIGINAL}
OLD = {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": LINEAR}
NEW = {"model_type": "llama", "rope_parameters": LINEAR | {"rope_theta": 500.0}}


def spec_of(config, overrides=None):
    return hub.model_spec(ModelConfig(name="any", config=config, overrides=overrides or {}), None)


@pytest.mark.parametrize("config", [OLD, NEW], ids=["old", "new"])
@pytest.mark.parametrize(
    ("overrides", "rope"),
    [
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 500.0}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 500.0}),
        ({"rope_parameters": YARN | {"rope_theta": 70.0}}, YARN | {"rope_theta": 70.0}),
        ({"rope_theta": 70.0}, LINEAR | {"rope_theta": 70.0}),
        ({"rope_parameters": {"rope_theta": 70.0}}, LINEAR | {"rope_theta": 70.0}),
        ({"rope_scaling": None}, {"rope_theta": 500.0}),
        ({"rope_parameters": {"rope_type": "default"}}, {"rope_theta": 500.0}),
    ],
)
def test_a_rope_in_either_spelling_changes_one_in_either(config, overrides, rope):
    assert spec_of(config, overrides) == spec_of({"model_type": "llama", "rope_parameters": rope})


def test_a_text_config_keeps_its_other_keys_and_sliding_layers_their_rope():
    def gemma(full):
        ropes = {"full_attention": full | {"rope_theta": 500.0}, "sliding_attention": {"rope_theta": 70.0}}
        return {"model_type": "gemma3", "text_config": {"num_hidden_layers": 7, "rope_parameters": ropes}}

    assert spec_of(gemma(LINEAR), {"text_config": {"rope_scaling": YARN}}) == spec_of(gemma(YARN))


def test_a_checkpoint_runs_as_transformers_runs_it_with_those_changes(make_llm, tmp_path):
    save_family(tmp_path, "qwen3", rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    changes = {"rope_parameters": YARN | {"rope_theta": 500.0}, "rms_norm_eps": 0.1}
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **changes)
    assert worst_of_prompts(make_llm(tmp_path, overrides={"rope_scaling": YARN, "rms_norm_eps": 0.1}), model) < 2e-3
    assert worst_of_prompts(make_llm(tmp_path), model) > 0.1


def test_the_frontend_sees_them_too(make_llm):
    greedy = SamplingParams(temperature=0, max_tokens=5)
    tokens = make_llm().generate([5, 6], greedy, use_tqdm=False)[0].outputs[0].token_ids
    with warnings.catch_warnings(action="error", category=UserWarning):
        llm = make_llm(overrides={"eos_token_id": tokens[0]})
    assert llm.generate([5, 6], greedy, use_tqdm=False)[0].outputs[0].token_ids == tokens[:1]


def test_one_that_changes_nothing_is_named_and_one_that_cannot_run_is_refused(make_llm):
    with pytest.warns(UserWarning, match="changes nothing") as said:
        make_llm(overrides={"rope_scalling": YARN, "rms_norm_eps": 0.1})
    assert [str(each.message) for each in said] == ["model.overrides.rope_scalling changes nothing in this model."]
    for overrides, message in (({"rope_scaling": 4}, "must be an object"), ({"model_type": "falcon"}, "'falcon'")):
        with pytest.raises(ConfigError, match=message):
            make_llm(overrides=overrides)


def test_int4_weights_that_were_kept_under_another_config_are_not_used(make_llm, tmp_path):
    """The number of heads says how BLOOM's one tensor is cut into Q, K and V."""
    save_family(tmp_path / "used", "bloom")
    shutil.copytree(tmp_path / "used", tmp_path / "fresh")
    make_llm(tmp_path / "used", quantization="int4")
    used, fresh = (
        make_llm(tmp_path / name, quantization="int4", overrides={"n_head": 3}) for name in ("used", "fresh")
    )
    assert torch.equal(last_logits(used, random_prompt(9)), last_logits(fresh, random_prompt(9)))
