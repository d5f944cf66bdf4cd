"""A search offers only what the model can do."""

import pytest

from support.families import save_family
from tune.tuner.recipe import files
from tune.tuner.search.space import Space

WEIGHTS = [{"model.quantization": "int8"}, {"model.quantization": "int4"}]
CACHE = [{"cache.dtype": "int8"}]


@pytest.mark.parametrize(
    ("family", "overrides", "formats"),
    [
        ("qwen3_5", [], WEIGHTS + CACHE),
        ("mamba2", [], WEIGHTS),
        ("deepseek_v3", [], WEIGHTS),
        ("olmo", ["model.implementation=transformers"], CACHE),
    ],
)
def test_only_formats_that_apply_to_the_model_are_offered(tmp_path, family, overrides, formats):
    save_family(tmp_path, family)
    assert Space.of(files.load([str(tmp_path), *overrides]).recipe).smaller_formats == formats


def test_mtp_is_tried_where_the_checkpoint_has_its_layers(tmp_path):
    def methods(*words):
        return [each["speculative.method"] for each in Space.of(files.load(list(words)).recipe).speculations]

    assert methods("qwen3.5-27b", "model.load_format=dummy") == ["ngram", "mtp"]
    save_family(tmp_path, "qwen3_5")  # its config counts one, which transformers does not save
    assert methods(str(tmp_path)) == ["ngram"]
