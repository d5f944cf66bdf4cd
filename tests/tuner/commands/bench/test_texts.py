"""Workloads that embed, rerank or classify."""

import json
from pathlib import Path

import pytest
import transformers

from support.commands import tune
from support.families import save_family
from support.scripted_server import scripted_server
from tune.cli import app
from tune.engine import ConfigError
from tune.tuner.commands.loading import load_recipe
from tune.tuner.recipe import files, fingerprints
from tune.tuner.recipe.model_files import with_task
from tune.tuner.search.space import Space
from tune.tuner.workload.formats import read_file


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The folder of a tiny model for each task."""
    folder = tmp_path_factory.mktemp("tasks")
    save_family(folder / "embed", "bert")
    for task, num_labels in (("rerank", 1), ("classify", 3)):
        save_family(folder / task, "bert", transformers.AutoModelForSequenceClassification, num_labels=num_labels)
    return folder


def reply_to_texts(request):
    texts = request.body.get("input") or request.body["documents"]
    usage = {"total_tokens": sum(len(text.split()) for text in texts)}
    request.reply(200, {"data" if "input" in request.body else "results": [{}] * len(texts), "usage": usage})


def bench(*flags, script=reply_to_texts, owner="vllm", code=0):
    with scripted_server(script, card={"owned_by": owner, "vocab_size": 1000}) as server:
        common = ["--base-url", server.url, "--tokenizer", "./none", "--num-warmups", 0, "--json"]
        result = tune("bench", "serve", *flags, *common)
    assert result.returncode == code, result.stderr
    return server.bodies, json.loads(result.stdout)


def test_the_task_is_the_models_and_a_generating_recipe_stays_as_it_is(models, tiny):
    for task in ("embed", "rerank", "classify"):
        assert with_task(load_recipe([str(models / task)])).recipe.workload.task == task
    loaded = load_recipe([tiny])
    assert fingerprints.of(with_task(loaded).recipe).workload == fingerprints.digest({})


def test_vllms_batch_size_divides_its_number_of_prompts():
    flags = "--backend openai-embeddings --random-input-len 7 --random-batch-size 4 --num-prompts 12"
    bodies, result = bench(*flags.split())
    assert [[len(text.split()) for text in body["input"]] for body in bodies] == [[7] * 4] * 3
    assert (result["completed"], result["total_input_sequences"], result["total_input_tokens"]) == (3, 12, 84)
    assert result["input_sequence_throughput"] == pytest.approx(4 * result["request_throughput"])


def test_a_random_pair_of_vllms_has_the_length_that_was_asked_for():
    flags = "--backend vllm-rerank --dataset-name random-rerank --random-input-len 22 --random-batch-size 5"
    bodies, _ = bench(*flags.split(), "--num-prompts", 10)
    lengths = [[len(text.split()) for text in (body["query"], *body["documents"])] for body in bodies]
    assert lengths == [[10] + [11] * 5] * 2 and bodies[0]["documents"] != bodies[1]["documents"]


@pytest.mark.parametrize(
    ("task", "name", "content", "expected"),
    [
        ("embed", "t.txt", "a, b\n\n# c\nd\ne\n", [["a, b", "# c"], ["d", "e"]]),
        ("embed", "t.csv", "id,text\n1,a\n2,b\n", [["a", "b"]]),
        (
            "embed",
            "t.jsonl",
            '{"body": {"input": ["a", "b", "c"]}}\n{"input": ["x"], "status": 500}',
            [["a", "b", "c"]],
        ),
        ("embed", "t.jsonl", '{"prompt": "a"}\n{"messages": [{"role": "user", "content": "b"}]}', [["a", "b"]]),
        ("rerank", "t.jsonl", '{"query": "q", "documents": ["a", {"text": "b"}, "c"]}', [["q", "a", "b", "c"]]),
        ("rerank", "t.csv", 'query,documents\nq,"[""a"", ""b""]"\nr,c\n', [["q", "a", "b"], ["r", "c"]]),
        ("rerank", "t.txt", "q\na\nb\nr\nc\n", [["q", "a", "b"], ["r", "c"]]),
    ],
)
def test_a_file_gives_single_texts_or_whole_requests(task, name, content, expected):
    Path(name).write_text(content)
    workload = f"workload={{task: {task}, dataset: {name}, batch_size: 2, shuffle: false}}"
    bodies, _ = bench(workload, "--num-prompts", -1, "--max-concurrency", 1)
    assert [body.get("input") or [body["query"], *body["documents"]] for body in bodies] == expected
    assert all(body["cache_salt"] and body["truncate_prompt_tokens"] == -1 for body in bodies)


def test_a_trace_of_embeddings_is_replayed_at_its_times():
    Path("t.csv").write_text("at_ms,tokens\n0,3\n50,0\n100,5\n")
    workload = "workload={task: embed, dataset: t.csv, columns: {time: at_ms, input_tokens: tokens}}"
    _, result = bench(workload, "--save-detailed")
    assert result["input_lens"] == [3, 5] and result["start_times"] == pytest.approx([0, 0.1])


def test_another_server_gets_none_of_vllms_fields():
    bodies, _ = bench("workload.task=embed", "--num-prompts", 1, owner="someone")
    assert bodies[0].keys() == {"model", "input"}


@pytest.mark.parametrize(
    ("reply", "failure"), [({"usage": {"total_tokens": 3}}, "no results"), ({"data": [{}]}, "no usage")]
)
def test_a_reply_without_results_or_usage_is_a_failure(reply, failure):
    _, result = bench("workload.task=embed", "--num-prompts", 1, script=lambda each: each.reply(200, reply), code=1)
    assert failure in next(iter(result["failures"]))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("search MODEL --slo p99_itl=1s", "in one piece"),
        ("verify MODEL --slo p50_tpot=1s --qps 1", "in one piece"),
        ("bench serve MODEL --goodput tpot:5", "in one piece"),
        ("search MODEL --slo p99_e2e=1s --max-loss 1%", "perplexity"),
        ("search MODEL --slo p99_e2e=1s search.space.scheduler.max_num_batched_tokens=[64]", "in one step"),
        ("plan MODEL --predict", "tune bench sweep"),
        ("bench sweep MODEL --batch", "decode steps"),
        ("bench serve MODEL --endpoint /v1/completions", "does not take requests to embed"),
        ("bench serve MODEL workload.multi_turn=true", "conversations"),
        ("bench serve ./absent workload.batch_size=2", "set workload.task"),
    ],
)
def test_what_makes_no_sense_for_the_task_is_refused(models, command, message):
    result = tune(*(models / "embed" if word == "MODEL" else word for word in command.split()))
    assert result.returncode == 2 and message in result.stderr


def test_a_list_of_documents_needs_a_query():
    Path("t.jsonl").write_text('{"query": "q", "documents": ["a"]}\n{"documents": ["a"]}')
    with pytest.raises(ConfigError, match=r"t\.jsonl:2: .*needs a `query`"):
        read_file(files.load(["workload={task: rerank, dataset: t.jsonl}"]).recipe.workload)


@pytest.mark.parametrize(("own", "budgets"), [(1024, [512, 1024, 2048, 4096]), (300, [300])])
def test_a_search_never_changes_an_encoders_context_or_tries_what_only_generation_has(models, own, budgets):
    loaded = files.load([str(models / "embed"), f"scheduler.max_num_batched_tokens={own}"])
    space = Space.of(with_task(loaded).recipe)
    assert sorted(space.choices["scheduler.max_num_batched_tokens"]) == budgets  # the model's context is 512
    assert not space.smaller_formats and not space.speculations


@pytest.mark.parametrize("task", ["embed", "rerank", "classify"])
def test_the_engine_alone_is_measured_in_texts(models, task, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit, match=r"^0$"):
            app(["bench", *arguments, str(models / task), "workload.batch_size=3", "cache.memory=16MiB", "--json"])
        return json.loads(capsys.readouterr().out)

    result = run("throughput", "--num-prompts", "5", "scheduler.max_num_seqs=2", "--report", "run.html")
    assert (result["num_requests"], result["total_input_sequences"], result["total_output_tokens"]) == (5, 15, 0)
    assert result["total_input_tokens"] > 15 * 32 and "Texts a second" in Path("run.html").read_text()
    result = run("latency", "--batch-size", "2", "--num-iters", "1")
    assert result["input_sequence_throughput"] == pytest.approx(6 / result["avg_latency"])


@pytest.mark.slow
@pytest.mark.parametrize("task", ["embed", "rerank", "classify"])
def test_a_real_server_is_measured_with_no_setting(models, task):
    result = tune("bench", "serve", models / task, "--num-prompts", 4, "--qps", 50)
    assert result.returncode == 0 and "4 completed" in result.stdout and "Texts/s" in result.stdout, result.stderr
    assert "TTFT" not in result.stdout
