"""What the released version's manual shows still works."""

import asyncio
import inspect
import json
import re
import shlex
from pathlib import Path

import pytest
import typer
from released import manual_sessions
from released.manual_sessions import MANUAL, link_model, run_session, write_inputs

from support.families import save_family
from support.models import SMOLLM2
from tune import cli, engine


def find_command(words):
    """Returns the command that a line such as `tune bench serve --qps 5` names, and its arguments."""
    command = typer.main.get_command(cli.app)
    arguments = words[1:]
    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    return command, arguments


def test_every_command_parses_and_its_overrides_are_valid(tune):
    assert len(MANUAL["commands"]) > 30
    for words in map(shlex.split, MANUAL["commands"]):
        command, arguments = find_command(words)
        command.make_context(command.name, arguments)
        if overrides := [word for word in words if re.match(r"[a-z_]+(\.[a-z_.]+=|=\{)", word)]:
            tune(f"validate llama {shlex.join(overrides)}")


def test_every_command_is_in_a_session_or_needs_other_hardware():
    sessions = [manual_sessions.WITHOUT_A_SERVER, manual_sessions.README, *manual_sessions.LONG_SESSIONS.values()]
    run = {step.command for steps in sessions for step in steps}
    not_run = {*manual_sessions.NEEDS_A_CLUSTER, *manual_sessions.NEEDS_A_LARGE_MODEL}
    assert run | not_run == {*MANUAL["commands"], *MANUAL["requests"]}


def test_the_commands_without_a_server_run(tune, repository, monkeypatch):
    write_inputs(repository, monkeypatch)
    for step in manual_sessions.WITHOUT_A_SERVER:
        printed = tune(step.line().removeprefix("tune "))
        assert re.search(step.pattern, printed.out + printed.err), step.command


@pytest.mark.slow
def test_the_readme_serves_chats_measures_and_stops(repository, monkeypatch):
    write_inputs(repository, monkeypatch)
    run_session(manual_sessions.README)


def test_no_benchmark_script_is_gone(repository):
    assert [script for script in MANUAL["scripts"] if not (repository / script).exists()] == []


def test_no_public_python_name_or_parameter_is_gone():
    for name, parameters in MANUAL["python_api"].items():
        owner, _, method = name.partition(".")
        function = getattr(getattr(engine, owner), method) if method else getattr(engine, owner)
        if parameters:
            assert set(parameters.split()) <= set(inspect.signature(function).parameters), name


def test_no_flag_is_gone():
    for words, flags in MANUAL["flags"].items():
        command, _ = find_command(words.split())
        known = {name for each in command.params for name in each.opts + each.secondary_opts}
        assert set(flags.split()) <= known, words


def test_no_key_is_gone_from_the_schema(tune):
    schema = json.loads(tune("schema").out)

    def keys(node, prefix=""):
        if "$ref" in node:
            yield from keys(schema["$defs"][node["$ref"].rpartition("/")[2]], prefix)
        for alternative in node.get("anyOf", ()):
            yield from keys(alternative, prefix)
        for name, child in node.get("properties", {}).items():
            yield prefix + name
            yield from keys(child, f"{prefix}{name}.")

    assert set(MANUAL["keys"]) <= set(keys(schema))


def test_every_recipe_is_valid(tune):
    Path("base.yaml").write_text("model: {name: ./llama}")
    assert len(MANUAL["recipes"]) > 10
    for text in MANUAL["recipes"]:
        Path("example.yaml").write_text(text)
        tune("validate example.yaml model.name=./llama")
    for name in MANUAL["built_in_recipes"]:
        tune(f"validate {name}")


def python_examples():
    for number, code in enumerate(MANUAL["python"]):
        starts_a_process = "AsyncLLM" in code
        yield pytest.param(code, id=str(number), marks=[pytest.mark.slow] if starts_a_process else [])


@pytest.mark.parametrize("code", list(python_examples()))
def test_every_python_example_runs(code, capsys):
    """A folder with the name of the examples' model comes before the hub, so they run unchanged on a tiny one."""
    link_model(SMOLLM2, "windowed")
    link_model("adapters/sql", "adapter")
    names = {}
    if "import " not in code:  # a fragment
        names = {name: getattr(engine, name) for name in ("LLM", "LoRARequest")}
        names |= {"model": SMOLLM2, "prompts": ["SELECT", "FROM"], "params": engine.SamplingParams(max_tokens=2)}
    exec(code, names)
    printed = capsys.readouterr().out
    assert bool(printed) == ("print(" in code)
    if "choice=" in code:
        assert printed in ("positive\n", "negative\n")


@pytest.mark.slow
def test_both_embedding_examples_give_the_same_vector(tmp_path):
    """The manual has these two in its running text."""

    async def embed(text):
        with engine.AsyncLLM("bert") as llm:
            return await llm.embed(text)

    save_family(tmp_path / "bert", "bert")
    vector = engine.LLM("bert").embed(["A cat."])[0].outputs.embedding
    assert asyncio.run(embed("A cat.")).outputs.embedding == pytest.approx(vector, abs=1e-5)
