from pathlib import Path

import pytest

from tune.engine import ConfigError
from tune.engine.models import families
from tune.tuner.recipe import files
from tune.tuner.recipe.document import Document
from tune.tuner.recipe.schema import declared_knobs

MODEL = "model:\n  name: a/b\n"


def load(text, *overrides):
    Path("chat.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return files.load(["chat.yaml", *overrides]).recipe


def test_the_command_line_beats_the_file_which_beats_the_default():
    text = MODEL + "cache: {prefix_caching: false, block_size: 32}\nscheduler: {max_num_seqs: 3}\n"
    recipe = load(text, "scheduler.max_num_seqs=5", "slo.p99.9_ttft=1s", "search.space.device.threads=[1, 2]")
    assert (recipe.cache.prefix_caching, recipe.cache.block_size, recipe.cache.memory) == (False, 32, "auto")
    assert (recipe.name, recipe.scheduler.max_num_seqs) == ("chat", 5)
    assert [(slo.metric, slo.percentile, slo.limit_s) for slo in recipe.slos] == [("ttft", 99.9, 1)]
    assert list(recipe.search.space) == ["device.threads"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MODEL + "scheduler:\n  max_seqs: 8", "4: unknown key scheduler.max_seqs; did you mean max_num_seqs?"),
        (MODEL + "schedular: {}", "3: unknown key schedular; did you mean scheduler?"),
        (MODEL + "max_num_seqs: 8", "3: unknown key max_num_seqs; did you mean scheduler.max_num_seqs?"),
        (MODEL + "cache.block_size: 32", "3: write cache.block_size as nested keys: `cache: {block_size: ...}`"),
        (MODEL + "  name: c/d", "3: model.name is repeated; it is also at chat.yaml:2"),
        (MODEL + "parallel: {data: 0}", "3: parallel.data: expected a whole number from 1"),
        (MODEL + "  dtype: int4", "3: model.dtype: input should be 'auto', 'bfloat16'"),
        (MODEL + "scheduler:\n\n  max_num_seqs: 0", "5: scheduler.max_num_seqs: input should be greater than or equal"),
        (MODEL + "scheduler: {max_num_seqs: true}", "3: scheduler.max_num_seqs: input should be a valid integer"),
        (MODEL + "cache: {memory: 2 gigs}", "3: cache.memory: expected auto, a size such as 2GiB"),
        (MODEL + "slo: {p99_e2e: 500}", "3: slo.p99_e2e: expected a time with its unit"),
        (MODEL + "slo:\n  p99_e2el: 1s", "4: unknown SLO p99_e2el; did you mean p99_e2e?"),
        (MODEL + "search:\n  space:\n    max_num_seqs: [1]", "5: cannot search max_num_seqs; did you mean scheduler."),
        (MODEL + "external: {command: serve --port 1}", "3: external.command: expected a list of arguments"),
        (MODEL + "external: {command: [serve, {port}]}", "3: external.command: put a placeholder in quotes"),
        (MODEL + "external: {command: [serve]}", "3: external: neither command nor env has {port}"),
        (MODEL + "external: {command: [serve, '{prot}']}", "3: external: {prot} is not in params; did you mean {port}"),
        (MODEL + "external: {command: ['{port}'], params: {n: 1}}", "3: external: neither command nor env has {n}"),
        (MODEL + "external: {command: ['{port}'], param: {}}", "3: unknown key external.param; did you mean params"),
        (MODEL + "external: {command: ['{port}']}\ncache: {block_size: 32}", "4: cache sets up tune's own engine"),
        (MODEL + "certificate: {verdict: pass}", "3: certificate.qps is required"),
        (MODEL + "search: {space: {cache.block_size: [16, 7]}}", "3: search.space.cache.block_size: input should"),
        (MODEL + "name: ../up", "3: name: expected up to 100 letters"),
        (MODEL + "version: 2\nnovelty: 1", "3: this recipe has format version 2"),
        (MODEL + "\tdtype: auto", "3: not valid YAML: indent with spaces"),
        ("name:\xa0x\n" + MODEL, "2: not valid YAML: line 1 has a no-break space"),
        (MODEL + "name: !!python/name:os.system x", "3: the YAML tag"),
        (MODEL + "cache: &a [*a]", "3: more than 16 levels"),
        (MODEL.encode() + b"name: caf\xe9\n", "3: not UTF-8"),
        (MODEL + "cache: {block-size: 32, block_size: 32}", "3: cache.block_size is repeated"),
        (MODEL + "server:\n  host: ${NO_SUCH}", "4: server.host: the environment has no NO_SUCH"),
        (MODEL + "  revision: ${a b}", "3: model.revision: expected ${NAME} or ${NAME:-default}"),
        (
            MODEL + "server: {port: ${PORT}}",
            "3: not valid YAML: inside braces or brackets, put a ${VARIABLE} in quotes",
        ),
        (MODEL + "name: ${HOME}", "3: name cannot hold a variable"),
        (MODEL + "extends: absent.yaml", "3: extends: absent.yaml is neither a file"),
        (MODEL + "extends: chat.yaml", "3: extends goes in a circle"),
        (MODEL + "extends: [a, b]", "3: extends takes one file"),
        (MODEL + "server: {ssl_keyfile: a.pem}", "3: server: ssl_keyfile needs ssl_certfile"),
        (MODEL + "server: {allowed_origins: [example.com]}", "3: server.allowed_origins: expected * or origins"),
        (MODEL + "logs: {max_size: 5%}", "3: logs.max_size: expected a size"),
        ("model: a/b", "1: model is a section; set its keys, such as model.name"),
        ("name: x", "1: model.name is required"),
        ("", "1: expected a recipe"),
    ],
)
def test_a_fault_is_reported_with_its_file_and_line(text, message):
    with pytest.raises(ConfigError) as error:
        load(text)
    assert str(error.value).startswith(f"chat.yaml:{message}")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("scheduler.max_seqs=8", "unknown key scheduler.max_seqs; did you mean max_num_seqs?"),
        ("schedular.max_num_seqs=8", "unknown key schedular; did you mean scheduler?"),
        ("server.port=high", "server.port: input should be a valid integer"),
        ("cache.memory=90", "cache.memory: a bare number counts bytes"),
        ("device.threads=5000", "device: threads is more than 1024"),
        ("server.port=", "the value is missing"),
        ("server.served_model_name=[a", "not valid YAML"),
    ],
)
def test_a_fault_in_an_override_is_blamed_on_it(override, message):
    with pytest.raises(ConfigError) as error:
        load(MODEL + "server: {port: 1}", override)
    assert str(error.value).startswith(f"argument {override}: {message}")


def test_aliases_cannot_blow_up():
    levels = "".join(f"k{i}: &k{i} [{', '.join([f'*k{i - 1}'] * 9)}]\n" for i in range(1, 12))
    with pytest.raises(ConfigError, match="20000 values"):
        load("k0: &k0 x\n" + levels)
    with pytest.raises(ConfigError, match="beyond 512 KiB"):
        load(MODEL + f"server: {{served_model_name: [&a {'x' * 100_000}{', *a' * 10_000}]}}")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    text = MODEL + '  revision: 0123456\ncache:\n  prefix_caching: no\n  block-size: "32"\n  memory: 2 GiB\nlogs:\n'
    recipe = load(text.replace("\n", "\r\n").encode(encoding))
    assert (recipe.model.revision, recipe.cache.prefix_caching, recipe.cache.block_size) == ("0123456", False, 32)


@pytest.mark.parametrize("name", ["smollm2", "smollm2-1.7b", "llama8b", "ngram", "draft", "eagle", "medusa"])
def test_a_built_in_recipe_is_found_by_name_or_path_and_survives_being_written(name):
    recipe = files.load([name, "slo.p99_e2e=1s"]).recipe
    assert recipe.name == name
    assert files.load([f"recipes/{name}.yaml", "slo.p99_e2e=1s"]).recipe == recipe
    assert load(files.dump(recipe)).model_dump() == recipe.model_dump()


# As transformers counts them in the real model's text side.
PARAMETERS = {
    "deepseek-v3": 671_026_404_352,
    "gemma3-1b": 999_885_952,
    "gemma4-26b-a4b": 25_233_141_760,
    "glm4.5-air": 106_852_245_504,
    "gpt-oss-120b": 116_829_156_672,
    "gpt-oss-20b": 20_914_757_184,
    "kimi-k2": 1_026_408_209_408,
    "lfm2-1.2b": 1_170_340_608,
    "llama8b": 8_030_261_248,
    "minimax-m2.5": 228_689_748_992,
    "mistral-7b": 7_248_023_552,
    "mixtral": 46_702_792_704,
    "nemotron3-nano": 31_577_937_344,
    "phi3-mini": 3_821_079_552,
    "qwen2.5-7b": 7_615_616_512,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3-8b": 8_190_735_360,
    "qwen3-vl-2b": 1_720_574_976,
    "qwen3.5-27b": 26_895_998_464,
    "qwen3.5-35b-a3b": 34_660_610_688,
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_recipes_stand_in_has_as_many_parameters_as_its_model(name):
    assert families.read(files.load([name]).recipe.model.config).parameters == PARAMETERS[name]


def test_a_model_stands_for_a_recipe_and_a_missing_file_does_not(tiny):
    assert files.load(["owner/Some-Model"]).recipe.model.name == "owner/Some-Model"
    assert files.load([tiny]).recipe.name == "tiny"
    for name in ("recipes/smolm2.yaml", "smolm2"):
        with pytest.raises(ConfigError, match=r"did you mean smollm2\?"):
            files.load([name])
    Path("chat.yaml").write_text(MODEL)
    for name, hint in {"chat": "did you mean chat.yaml", "smollm2.tuned.yaml": "`tune search` writes it"}.items():
        with pytest.raises(ConfigError, match=hint):
            files.load([name])


@pytest.mark.parametrize("override", ["scheduler.max_num_sqs=null", "schedulr=null", "scheduler={max_num_sqs: }"])
def test_a_misspelt_key_is_refused_even_without_a_value(override):
    with pytest.raises(ConfigError, match="did you mean"):
        files.load([override])


def test_a_recipe_adds_to_the_ones_that_it_extends():
    Path("shared").mkdir()
    Path("shared/base.yaml").write_text(
        "extends: smollm2-1.7b\nname: base\nscheduler: {max_num_seqs: 3, max_queue: 4, policy: priority}\n"
        "server: {served_model_name: [a, b]}"
    )
    Path("shared/team.yaml").write_text("extends: base.yaml\nslo: {p99_e2e: 1s}\nscheduler:")
    recipe = load("extends: shared/team.yaml\nscheduler: {max_queue: 5, policy: }\nserver: {served_model_name: [c]}")
    assert (recipe.name, recipe.model.name[-13:], recipe.slo) == ("chat", "1.7B-Instruct", {"p99_e2e": "1s"})
    assert (recipe.scheduler.max_num_seqs, recipe.scheduler.max_queue, recipe.scheduler.policy) == (3, 5, "fcfs")
    assert recipe.server.served_model_name == ("c",)
    assert load(files.dump(recipe)) == recipe

    Path("shared/base.yaml").write_text(MODEL + "cache:\n  block_size: 7")
    with pytest.raises(ConfigError, match=r"^shared/base\.yaml:4: cache\.block_size"):
        load("extends: shared/team.yaml\ncache: {memory: 1GiB}")


def test_variables_are_expanded_once_and_written_as_they_stood(monkeypatch):
    for name, value in {"PORT": "09", "SECRET": "hunter${PORT}", "EMPTY": ""}.items():
        monkeypatch.setenv(name, value)
    text = MODEL + "  chat_template: '${{ price }} $${HOME}'\ncache:\n  block_size: ${EMPTY:-32}\n"
    text += "server:\n  port: ${PORT}\n  served_model_name: [plain, 'a-${SECRET}']\n  host: ${UNSET}"
    recipe = load(text, "server.host=::1")
    assert (recipe.server.port, recipe.cache.block_size) == (9, 32)
    assert recipe.server.served_model_name == ("plain", "a-hunter${PORT}")
    assert recipe.model.chat_template == "${{ price }} ${HOME}"

    written = files.dump(recipe.changed({"cache.block_size": 64}))
    assert "hunter" not in written and "port: ${PORT}" in written and "block_size: 64" in written
    assert load(written).model_dump() == recipe.changed({"cache.block_size": 64}).model_dump()


def test_an_external_command_is_run_with_its_variables_and_shown_without(monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    recipe = load(MODEL + "external: {command: [serve, '{port}', '--key=${SECRET}']}")
    assert recipe.external.filled("m", "h", 1)[0] == ["serve", "1", "--key=hunter2"]
    assert recipe.command_line() == "serve 8000 '--key=${SECRET}'"


def test_variables_cannot_blow_up(monkeypatch):
    monkeypatch.setenv("LARGE", "x" * 100_000)
    with pytest.raises(ConfigError, match="at most 256 KiB"):
        load(MODEL + "  revision: " + "${LARGE}" * 20_000)


def test_a_recipe_yaml_goes_by_its_folder():
    Path("shop").mkdir()
    Path("shop/recipe.yaml").write_text(MODEL)
    assert files.load(["shop/recipe.yaml"]).recipe.name == "shop"


def test_names_that_users_choose_stay_as_typed_in_every_mapping():
    recipe = load(MODEL + "lora: {adapters: {sql-lora: a/c, sql_lora: a/d}, max-loras: 2}", "lora.adapters.v1.5-b=a/e")
    assert list(recipe.lora.adapters) == ["sql-lora", "sql_lora", "v1.5-b"]
    assert files.parse(files.dump(recipe), "dump", {}) == recipe

    knobs = declared_knobs(inside_optional=True)
    mappings = {name for name, field in knobs.items() if "dict[" in str(field.annotation)}
    for name in mappings - {"slo", "search.space", "certificate.slos", "model.generation"}:  # whose keys are tune's own
        (document := Document()).override(f"{name}={{My-Name: 1}}")
        section, knob = name.split(".")
        assert list(document.data[section][knob]) == ["My-Name"]


def test_an_external_servers_secrets_are_not_printed_with_its_command():
    command = "[serve, '{port}', --api-key, hunter2, --hf-token=hunter2, 'redis://:hunter2@kv', --max-tokens, 5]"
    env = "{HF_TOKEN: hunter2, apikey: hunter2, STORE: 'redis://:hunter2@kv', MAX_TOKENS: 5}"
    line = load(f"{MODEL}external: {{command: {command}, env: {env}}}").command_line(1)
    assert "hunter2" not in line and line.startswith('env HF_TOKEN="$HF_TOKEN"')
    assert "MAX_TOKENS=5 serve 1" in line and line.endswith("--max-tokens 5")
    assert "hunter2" not in files.load(["chat.yaml", "external.env.HF_TOKEN=hunter2"]).origin
    assert files.copy("chat.yaml", Path("copy.yaml"), force=False).stat().st_mode & 0o077 == 0


def test_a_url_without_a_scheme_is_refused_without_its_password():
    with pytest.raises(ConfigError, match="expected a url") as refusal:
        load(MODEL, "kv_store.url=me:hunter2@kv:6379")
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("key", ["model.overrides", "workload.extra_body"])
def test_free_form_mappings_keep_their_types_and_keys_in_files_and_overrides(key):
    section, name = key.split(".")
    inner = "{Rope-Theta: 1e6, window: null, tied: false, nested: {a-b: [1, '2', -1e-5, '1e3']}}"
    Path("base.yaml").write_text("model: {name: a/b}")
    Path("r.yaml").write_text(f"extends: base.yaml\n{section}: {{{name}: {inner}}}")
    overrides = [f"{key}.{each}" for each in ("Rope-Theta=1e6", "window=null", "tied=false")]
    overrides.append(f"{key}.nested.a-b=[1, '2', -1e-5, '1e3']")
    expected = {"Rope-Theta": 1e6, "window": None, "tied": False, "nested": {"a-b": [1, "2", -1e-5, "1e3"]}}
    for arguments in (["r.yaml"], ["a/b", f"{key}={inner}"], ["a/b", *overrides]):
        assert repr(files.load(arguments).recipe.get(key)) == repr(expected)


def test_sampling_defaults_arrive_as_numbers():
    recipe = files.load(["a/b", "model.generation={top_k: 20, min_p: null}", "model.generation.temperature=0.5"]).recipe
    assert recipe.model.generation == {"top_k": 20, "temperature": 0.5}
