from contextlib import closing
from pathlib import Path

from tune.tuner.commands.loading import load_recipe
from tune.tuner.deploy.registry import records as registry
from tune.tuner.recipe import files


def test_the_default_is_the_local_file_then_the_only_deployment_then_smollm2():
    assert load_recipe([]).origin == "the built-in recipe smollm2"
    with closing(registry.NameLock("chat")) as claim:
        claim.publish("http://127.0.0.1:1", files.dump(files.load(["a/b", "name=chat"]).recipe))
        assert load_recipe([]).recipe.model.name == "a/b"
        Path("recipe.yaml").write_text("model: {name: c/d}")
        assert load_recipe([]).recipe.model.name == "c/d"
    assert registry.running() == []
