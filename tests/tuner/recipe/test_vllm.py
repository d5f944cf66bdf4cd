from pathlib import Path

import pytest

from support.commands import tune
from tune.engine import ConfigError
from tune.tuner.recipe import files
from tune.tuner.recipe.vllm import import_recipe

COMMAND = """VLLM_CPU_KVCACHE_SPACE=4 vllm serve --enforce-eager a/b --dtype half --max-model-len=8K --max_num_seqs 8 \\
  --no-enable-prefix-caching --served-model-name x y --api-key hunter2 -tp 2 -pp 1 --block-size 8 --port 9000
  --allowed-origins '["https://a.test"]' --ssl-keyfile k.pem --ssl-certfile c.pem --enable-chunked-prefill"""


def test_a_command_line_becomes_a_recipe_and_a_list_of_what_stayed_behind():
    imported = import_recipe([COMMAND], None)
    Path("out.yaml").write_text(imported.text)
    assert files.load(["out.yaml"]).recipe.as_written() == {
        "version": 1,
        "name": "b",
        "model": {"name": "a/b", "dtype": "float16", "max_model_len": 8192},
        "device": {"enforce_eager": True},
        "parallel": {"tensor": 2, "pipeline": 1},
        "cache": {"memory": "4GiB", "prefix_caching": False},
        "scheduler": {"max_num_seqs": 8},
        "server": {
            "port": 9000,
            "served_model_name": ["x", "y"],
            "allowed_origins": ["https://a.test"],
            "ssl_certfile": "c.pem",
            "ssl_keyfile": "k.pem",
        },
    }
    flags = [line.partition(":")[0] for line in imported.left_behind]
    assert flags == ["--api-key", "--block-size"] and "hunter2" not in imported.text


def test_the_flags_for_a_gpu_carry_over_and_a_size_beats_a_share():
    command = "vllm serve a/b --gpu-memory-utilization 0.85 --device cuda --no-async-scheduling"
    recipe = import_recipe([command], None).recipe
    assert (recipe.cache.memory, recipe.device.type, recipe.device.async_scheduling) == ("85%", "cuda", False)
    both = command.replace("a/b", "a/b --kv-cache-memory-bytes 1G")
    assert import_recipe([both], None).recipe.cache.memory == str(2**30)
    assert "--gpu-memory-utilization" in import_recipe([command.replace("0.85", "85")], None).left_behind[0]


def test_a_config_file_is_read_alone_or_below_a_command_line():
    Path("vllm.yaml").write_text("port: 1\nmax_num_seqs: 2\nenable-prefix-caching: false\nswap-space: 4\nhost:\n")
    assert "--model" in tune("import", "vllm.yaml").stderr
    result = tune("import", "vllm.yaml", "--model", "a/b")
    assert "prefix_caching: false" in result.stdout and "Not carried over: --swap-space" in result.stderr

    command = ["--", "vllm", "serve", "c/d", "--config", "vllm.yaml", "--port", "3"]
    assert tune("import", "--out", "out.yaml", *command).returncode == 0
    recipe = files.load(["out.yaml"]).recipe
    assert (recipe.model.name, recipe.server.port, recipe.scheduler.max_num_seqs) == ("c/d", 3, 2)
    assert tune("import", "--out", "out.yaml", *command).returncode == 2


def test_the_older_entry_point_is_read_too():
    command = "python3 -m vllm.entrypoints.openai.api_server --model a/b --max-model-len -1 --chat-template ${x}"
    recipe = import_recipe(command.split(), None).recipe
    assert (recipe.model.name, recipe.model.max_model_len, recipe.model.chat_template) == ("a/b", "auto", "${x}")


@pytest.mark.parametrize("words", [["absent.yaml"], ["vllm", "bench", "a/b"], ["vllm", "serve"], ["vllm serve 'a"]])
def test_what_is_neither_is_refused(words):
    with pytest.raises(ConfigError):
        import_recipe(words, None)


def test_one_faulty_entry_of_a_mapping_leaves_the_others():
    config = '{"prompt_lookup_min": 5, "prompt_lookup_max": 6, "disable_by_batch_size": 8, "method": "ngram"}'
    words = ["vllm", "serve", "a/b", "--speculative-config", config, "--lora-modules", "sql-lora=a/c", "broken"]
    imported = import_recipe(words, None)
    written = imported.recipe.as_written()
    assert written["speculative"] == {"method": "ngram", "prompt_lookup_min": 5, "prompt_lookup_max": 6}
    assert written["lora"] == {"adapters": {"sql-lora": "a/c"}}
    unknown, broken = imported.left_behind
    assert "speculative.disable_by_batch_size" in unknown and "lora.adapters.broken" in broken


@pytest.mark.parametrize(("given", "expected"), [("fp8", "fp8"), ("awq_marlin", "none"), ("auto-round", "none")])
def test_quantization_carries_over_unless_the_checkpoint_states_it(given, expected):
    imported = import_recipe(["vllm", "serve", "a/b", "-q", given, "--kv-cache-dtype", "fp8_e4m3"], None)
    assert (imported.recipe.model.quantization, imported.recipe.cache.dtype) == (expected, "fp8")
    assert imported.left_behind == []
