"""Command lines that were written for `vllm bench serve`."""

import json
import shlex
import threading
from pathlib import Path

import pytest

from support.scripted_server import scripted_server
from tune.cli import app
from tune.engine import ConfigError

CARD = {"owned_by": "vllm", "vocab_size": 1000}


@pytest.fixture
def bench(capsys):
    """Runs a command against a scripted server. Returns the requests that it got, the result and the messages."""

    def run(flags, script=None, code=0):
        with scripted_server(*filter(None, [script]), card=CARD) as server, pytest.raises(SystemExit) as ended:
            common = f"--port {server.server_port} --tokenizer ./none --num-warmups 0 --json"
            app(["bench", "serve", *shlex.split(f"{common} {flags}")], prog_name="tune")
        printed = capsys.readouterr()
        assert ended.value.code == code, printed.err
        return server.bodies, json.loads(printed.out), printed.err

    return run


def write_rows(name, *rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_flags_may_be_shortened_or_have_underscores(bench):
    bodies, _, _ = bench("--trust-remote-code --dataset_name random --random-input 9 --random_output=3 --num-prompt 2")
    assert [(len(body["prompt"]), body["max_tokens"]) for body in bodies] == [(9, 3)] * 2


def test_sampling_flags_and_an_extra_body_reach_every_request_and_the_result(bench):
    extra = {"top_k": 7, "chat_template_kwargs": {"My-Key": False, "text": "${HOME}"}, "tiny": 1e-7}
    flags = "--temperature=0.3 --top-p 0.75 --top-k -1 --repetition-penalty 1.1 --logprobs 2 --num-prompts 2"
    bodies, result, _ = bench(f"{flags} --request-rate inf --extra-body '{json.dumps(extra)}'")
    expected = {"temperature": 0.3, "top_p": 0.75, "repetition_penalty": 1.1, "logprobs": 2} | extra
    assert [body.items() >= expected.items() for body in bodies] == [True, True]
    assert result["workload"]["extra_body"] == expected


def test_headers_and_metadata_take_several_values(bench):
    seen = []

    def script(request):
        seen.append((request.headers["x-a"], request.headers.get_all("authorization")))
        request.complete()

    flags = "--header x-a=1 'authorization=Bearer a=b' --metadata tp=2 completed=no --label run --num-prompts 1"
    _, result, messages = bench(flags, script)
    assert seen == [("1", ["Bearer a=b"])] and "Bearer" not in messages
    assert (result["tp"], result["label"], result["completed"]) == ("2", "run", 1)


@pytest.mark.parametrize(
    ("flags", "lengths"),
    [
        ("custom", [3, 4]),
        ("custom --custom-output-len 9", [9, 9]),
        ("custom --custom-output-len -1 --random-output-len 9", [3, 4]),
        ("hf --hf-output-len 5", [5, 5]),
        ("sharegpt --output-len 6 --hf-output-len 5", [6, 6]),
    ],
)
def test_a_datasets_own_output_length_beats_its_rows(bench, flags, lengths):
    write_rows("p.jsonl", {"prompt": "one", "output_tokens": 3}, {"prompt": "two", "output_tokens": 4})
    bodies, _, _ = bench(f"--dataset-path p.jsonl --num-prompts -1 --dataset-name {flags}")
    assert sorted(body["max_tokens"] for body in bodies) == lengths


def test_a_benchmarks_questions_go_through_the_chat_template_once_each_and_in_order(bench):
    write_rows("q.jsonl", *({"category": "ab"[n % 2], "turns": [f"first {n}", "second"]} for n in range(9)))
    flags = "--dataset-name spec_bench --dataset-path q.jsonl --spec-bench-category b --endpoint /v1/completions"
    flags += " --disable-shuffle --max-concurrency 1"
    bodies, _, _ = bench(f"{flags} --num-prompts 99999999 --no-oversample")
    assert [body["messages"] for body in bodies] == [[{"role": "user", "content": f"first {n}"}] for n in (1, 3, 5, 7)]
    assert {body["max_tokens"] for body in bodies} == {256}
    bodies, _, _ = bench(f"{flags} --num-prompts 5 --skip-chat-template")
    assert [body["prompt"] for body in bodies] == [f"first {n}" for n in (1, 3, 5, 7, 1)]


def test_speed_bench_is_a_folder_with_a_file_for_each_subset(bench):
    write_rows("throughput_1k.jsonl", {"messages": [{"role": "user", "content": text} for text in "ab"]})
    flags = "--speed-bench-dataset-subset throughput_1k --speed-bench-output-len 2 --num-prompts -1"
    bodies, _, _ = bench(f"--dataset-name speed_bench --dataset-path . {flags}")
    assert [(body["messages"], body["max_tokens"]) for body in bodies] == [([{"role": "user", "content": "a"}], 2)]


def test_repeated_prefixes_are_as_many_and_as_long_as_asked(bench):
    flags = "--prefix-repetition-prefix-len 8 --prefix-repetition-suffix-len 5 --prefix-repetition-num-prefixes 3"
    bodies, _, _ = bench(f"--dataset-name prefix_repetition --num-prompts 30 {flags}")
    assert [len({tuple(body["prompt"][:n]) for body in bodies}) for n in (8, 13)] == [3, 30]
    assert {(len(body["prompt"]), body["max_tokens"]) for body in bodies} == {(13, 128)}


def test_the_sonnets_length_includes_its_prefix(bench):
    bodies, _, messages = bench("--dataset-name sonnet --sonnet-input-len 30 --sonnet-prefix-len 10 --num-prompts 2")
    first, second = (body["prompt"] for body in bodies)
    assert len(first) == 30 and first[:10] == second[:10] and first[10:] != second[10:] and "random tokens" in messages


def test_a_timed_trace_keeps_its_times_and_blocks(bench):
    rows = [{"at": at, "input_length": 8, "output_length": 1, "hash_ids": [1, at]} for at in (0, 100)]
    write_rows("t.jsonl", *rows)
    flags = "--timed-trace-label-timestamp at --timed-trace-chunk-hash-size 4 --timed-trace-sec-multiplier 0.001"
    bodies, result, _ = bench(f"--dataset-name timed_trace --dataset-path t.jsonl {flags} --save-detailed")
    assert result["start_times"] == pytest.approx([0, 0.1])
    assert [len({tuple(body["prompt"][:n]) for body in bodies}) for n in (4, 8)] == [1, 2]


def test_the_responses_api_is_timed_by_its_deltas(bench):
    def script(request):
        request.event({"type": "response.created", "response": {"error": None}})
        for kind in ("reasoning_text", "output_text", "output_text"):
            request.event({"type": f"response.{kind}.delta", "delta": "x"})
        usage = {"input_tokens": 9, "output_tokens": request.body["max_output_tokens"]}
        request.event({"type": "response.incomplete", "response": {"usage": usage}})

    bodies, result, _ = bench("--backend openai-responses --output-len 3 --num-prompts 1 --save-detailed", script)
    assert (result["input_lens"], result["output_lens"], len(result["itls"][0])) == ([9], [3], 2)
    assert bodies[0]["store"] is False and len(bodies[0]["input"][0]["content"].split()) == 32


def test_a_response_that_fails_in_its_stream_is_a_failure(bench):
    def script(request):
        request.event({"type": "response.failed", "response": {"error": {"message": "lost the engine"}}})

    _, result, _ = bench("--backend openai-responses --num-prompts 1", script, code=1)
    assert "lost the engine" in next(iter(result["failures"]))


def test_flags_that_change_no_measurement_are_dropped_with_a_note(bench):
    bodies, _, messages = bench("--tokenizer-mode slow --plot-time --disable-tqdm --num-prompts 1")
    assert len(bodies) == 1 and messages.count("has no effect") == 3 and "--plot-timeline has" in messages


def test_each_row_is_sent_once_at_the_rate_that_was_asked_for(bench):
    write_rows("p.jsonl", *({"prompt": text} for text in "abcde"))
    bodies, result, _ = bench("--dataset-path p.jsonl --num-prompts -1 --request-rate 50")
    assert sorted(body["prompt"] for body in bodies) == list("abcde")
    assert result["offered_request_rate"] == pytest.approx(50)


def test_a_server_that_is_still_starting_is_waited_for():
    with scripted_server(models_status=503) as server:
        threading.Timer(0.2, setattr, (server, "models_status", 200)).start()
        with pytest.raises(SystemExit, match=r"^0$"):
            app(f"bench serve --base-url {server.url} --ready-check-timeout-sec 60 --num-prompts 1".split())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--random 5", "ambiguous; it could be --random-batch-size, --random-input-len, --random-output-len"),
        ("--ramp_up_strategy linear", "tune bench sweep"),
        ("--random-mm-bucket-config {}", "only text"),
        ("--dataset-name random-mm", "only text"),
        ("--backend openai-audio", "not supported"),
        ("--dataset-name hf --dataset-path owner/rows", "Save its rows as JSONL"),
        ("--dataset-name nonsense", "expected one of random,"),
        ("--sharegpt-output-len 5", "goes with --dataset-name sharegpt"),
        ("--num-prompts -1", "needs --dataset-path"),
        ("--num-prompts 0", "expected 1 to"),
        ("--extra-body [1]", "expected a JSON object"),
        ('--extra-body {"stream":false}', "cannot set stream"),
        ("--logprobs 1 --backend openai-chat", "--extra-body"),
        ("--header a=1 smollm2", "name the recipe and its settings before it"),
        ("--metadata a=1 workload.input_len=5", "name the recipe and its settings before it"),
        ("--header content-length=1", "cannot set Content-Length"),
        ("--header a=é", "printable ASCII"),
        ("--self-timed", "needs a trace"),
        ("--max-num-seqs 4", "scheduler.max_num_seqs=VALUE"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_the_reason(flags, message):
    with pytest.raises(ConfigError, match=message):
        app(["bench", "serve", "./absent", *flags.split()], prog_name="tune")
