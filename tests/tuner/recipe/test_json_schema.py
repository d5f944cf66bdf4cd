import json

import pytest
import yaml
from jsonschema import Draft202012Validator

from support.commands import tune
from tune.tuner.recipe.json_schema import json_schema
from tune.tuner.recipe.schema import declared_knobs

MODEL = "model: {name: a/b}\n"


def test_the_command_prints_a_valid_schema_with_every_knobs_help():
    schema = json.loads(tune("schema").stdout)
    Draft202012Validator.check_schema(schema)
    assert [
        name for name, knob in declared_knobs().items() if json.dumps(knob.description)[:-1] not in json.dumps(schema)
    ] == []


def test_it_accepts_the_built_in_recipes(repository):
    validator = Draft202012Validator(json_schema())
    for file in (repository / "recipes").glob("*.yaml"):
        validator.validate(yaml.safe_load(file.read_text()))


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ("extends: smollm2\nmodel: {dtype: float32, revision: 123}", True),
        (MODEL + "cache: {memory: 2 GiB}\ndevice: {threads: auto}\nlogs:\nslo: {p99_e2e: 1.5s}", True),
        (MODEL + "server: {port: '${PORT:-80}', served_model_name: one}", True),
        ("name: x", False),
        (MODEL + "scheduler: {max_seqs: 1}", False),
        (MODEL + "scheduler: {max_num_seqs: 0}", False),
        (MODEL + "cache: {memory: 2 gigs}", False),
        (MODEL + "device: {threads: many}", False),
        (MODEL + "slo: {p99_e2el: 1s}", False),
        (MODEL + "slo: {p99_e2e: 500}", False),
    ],
)
def test_it_agrees_with_the_loader(text, is_valid):
    assert Draft202012Validator(json_schema()).is_valid(yaml.safe_load(text)) == is_valid
