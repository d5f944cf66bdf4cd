"""Files as people save them read like clean ones, and broken ones say where and why."""

import gzip
import itertools
import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from support.tools import WEATHER
from tune.engine import ConfigError
from tune.tuner.recipe import files
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.prompts import Prompts

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2023-11-30 23:59:58.5000000,1374,44\n2023-12-01 00:00:01.0000000,396,109\n"
EXPECTED = [(0, 1374, 44), (2.5, 396, 109)]
MAPPED = "workload.columns={time: at, input_tokens: usage.in, output_tokens: usage.out}"


def dataset(content, *overrides, say=lambda _: None):
    Path("data").write_bytes(content if isinstance(content, bytes) else content.encode())
    recipe = files.load(["workload.dataset=data", *overrides]).recipe
    return Dataset(recipe.workload, recipe.model, say)


def rows(content, *overrides):
    return [(s.time_s, s.input_len, s.output_len) for s in dataset(content, *overrides).replay(None, 1e9)]


def at(first, second):
    return f'{HEADER}"{first}",1374,44\n"{second}",396,109\n'


SPELLINGS = {
    "clean": AZURE,
    "bom and crlf": AZURE.replace("\n", "\r\n").encode("utf-8-sig"),
    "cr": AZURE.replace("\n", "\r"),
    "utf-16 with tabs": AZURE.replace(",", "\t").encode("utf-16"),
    "utf-16 without a bom": AZURE.encode("utf-16-be"),
    "gzip": gzip.compress(AZURE.encode("utf-16")),
    "semicolons": "sep=;\n" + AZURE.replace(",", ";").replace(".", ",").replace("1374", "1.374"),
    "header case": AZURE.replace(HEADER, " Time stamp , context_tokens,Generated Tokens,\n"),
    "title and blank rows": "Größen, November\n\n".encode("cp1252")
    + AZURE.replace("44\n", f"44\n,,\n\n{HEADER}").encode(),
    "numbers": AZURE.replace("1374", '"1,374"').replace(",44", ",44.0"),
    "comments": AZURE.replace("44\n", "44\n# restarted, twice\n"),
    "pasted from markdown": f"```csv\n{AZURE}```\n",
    "unsorted": HEADER + "".join(reversed(AZURE.splitlines(keepends=True)[1:])),
    "zones": at("2023-11-30T23:59:58.5Z", "2023-12-01T01:00:01+01:00"),
    "day first": at("30.11.2023 23:59:58.5", "01.12.2023 00:00:01"),
    "month first": at("11/30/23 11:59:58.5 PM", "12/1/23 12:00:01 AM"),
    "named months": at("Nov 30, 2023 23:59:58.5", "01/Dec/2023:00:00:01 +0000"),
    "past midnight": at("23:59:58.5", "00:00:01"),
    "the end of summer time": at("2024-11-03 01:59:58.5 PDT", "2024-11-03 01:00:01 PST"),
    "epoch milliseconds": at(1701388798500, 1701388801000),
    "burstgpt": "Timestamp,Model,Request tokens,Response tokens\n5,GPT-4,1374,44\n6,GPT-4,9,0\n7.5,GPT-4,396,109",
    "mooncake": '{"timestamp": 0, "input_length": 1374, "output_length": 44}\n\n'
    '{"timestamp": 2500, "input_length": "396", "output_length": 109}',
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_requests(spelling):
    assert rows(SPELLINGS[spelling]) == EXPECTED


@pytest.mark.parametrize("indent", [None, 2])
def test_a_log_is_read_through_its_columns_and_across_buffers(indent):
    log = [{"at": 1.7e9 + i, "note": "[x" * (i % 900), "usage": {"in": i + 1, "out": 2}} for i in range(3000)]
    expected = [(i, i + 1, 2) for i in range(3000)]
    assert rows(json.dumps(log, indent=indent), MAPPED) == expected
    assert rows("\n".join(json.dumps(row, indent=indent) for row in log), MAPPED) == expected
    broken = "\n".join(map(json.dumps, log)).replace('"in": 2500,', '"in": 2500')
    with pytest.raises(ConfigError, match="data:2500: not valid JSON"):
        rows(broken, MAPPED)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "data is empty"),
        (HEADER, "holds no request"),
        ("\nwhen,in,out\n1,2,3", "data:2: no known columns.*workload.columns"),
        ('{"when": 1}', "data:1: no known columns among when"),
        (AZURE.replace("396", "many"), "data:3: ContextTokens: expected a whole number of tokens, got 'many'"),
        (AZURE.replace("396", "-4"), "data:3: ContextTokens"),
        (AZURE.replace(",109", ""), "data:3: GeneratedTokens"),
        (AZURE.replace("1374", "1,374"), "data:2: 4 cells, but the header has 3"),
        (AZURE.replace("1374", "2.000"), "could be 2 or 2000"),
        (at("1,000", "2,500"), "thousands or decimals"),
        (at("1700000000,5", "1.185"), "data:3: TIMESTAMP: beside 1700000000,5, the dot in 1.185 could mark thousands"),
        (at("#DIV/0!", "2023-12-01 00:00:01"), "data:2: TIMESTAMP: .*got '#DIV/0!'"),
        (at("24/01/31 23:59:59", "24/02/01 00:00:01"), "four digits"),
        (at("15:46.7", "15:47.0"), "data:2: TIMESTAMP: expected a date and time"),
        (at(45246.76, 45246.77), "data:2: .*workload.columns.time_unit"),
        (at("01/02/2024 23:59:59", "02/02/2024 00:00:01"), "workload.columns.date_order"),
        (at("13/01/2024 10:00", "01/13/2024 10:00"), "data:3: TIMESTAMP"),
        ('[{"prompt": "a"},\n', "ends inside its array"),
        ('{"prompt": "a"}\n{"prompt": 5}', "data:2: expected `prompt` as text"),
        ('{"prompt": "é"}'.encode("cp1252"), "data:1: the text is not UTF-8"),
        (gzip.compress(AZURE.encode())[:-9], "cannot read data"),
        (b"PK\x03\x04", "save it as CSV"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_what_is_broken_or_ambiguous_is_named(content, message):
    with pytest.raises(ConfigError, match=message):
        rows(content)


def test_settings_settle_what_is_ambiguous():
    dates = at("01/02/2024 23:59:58.5", "02/02/2024 00:00:01")
    assert (
        rows(dates, "workload.columns.date_order=dmy") == rows(at(0, 2500), "workload.columns.time_unit=ms") == EXPECTED
    )


def test_a_prompt_in_a_csv_may_begin_like_a_comment(tiny):
    (sample,) = dataset("prompt,output_tokens\n#include <x>,3", f"model.name={tiny}").replay(None, 1)
    assert sample.content == "#include <x>"


def test_the_summary_says_what_was_read():
    said = []
    dataset(SPELLINGS["burstgpt"], say=said.append)
    assert said == [
        "Read data as a BurstGPT trace: 2 requests over 2.5 s (0.4/s); tokens in: mean 885.0, most 1,374; "
        "tokens out: mean 76.5, most 109; left out 1 without a prompt or an answer"
    ]


def shared_length(a, b):
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


@pytest.mark.parametrize(("scale", "shared"), [(1, 1024), (0.1, 102)])
def test_mooncakes_prefixes_are_shared_within_a_run_only(scale, shared):
    lines = [
        {"timestamp": 0, "input_length": 1300, "output_length": 1, "hash_ids": ids} for ids in ([0, 1, 2], [0, 1, 3])
    ]
    samples = dataset("\n".join(map(json.dumps, lines)), f"workload.length_scale={scale}").draw(0, None)
    run, (a, b, a_again) = Prompts(10**9), itertools.islice(samples, 3)
    assert (len(run.make(a)), shared_length(run.make(a), run.make(b))) == (1300 * scale, shared)
    assert shared_length(run.make(a), run.make(a_again)) == shared_length(run.make(a), Prompts(10**9).make(a)) == 0


@pytest.mark.parametrize(("prefix_len", "shared"), [(0, 30), (8, 8)])
def test_a_prefix_id_joins_requests(prefix_len, shared):
    mapping = "workload.columns={input_tokens: i, output_tokens: o, prefix: chat}"
    samples = dataset("i,o,chat\n30,1,x\n50,1,x\n50,1,y", mapping, f"workload.prefix_len={prefix_len}").draw(0, None)
    a, b, c = map(Prompts(10**9).make, itertools.islice(samples, 3))
    assert (shared_length(a, b), shared_length(b, c)) == (shared, 0)


def test_sharegpt_gives_first_questions_with_the_length_of_their_answers(tiny):
    def talk(*turns):
        return {"conversations": [{"from": who, "value": text} for who, text in turns]}

    talks = [
        talk(("gpt", "Hi"), (" Human ", "why?"), ("gpt", "the lazy dog")),
        talk(),
        talk(("human", "x" * 200), ("gpt", "y")),
    ]
    data = dataset(json.dumps(talks), f"model.name={tiny}")
    expected = len(AutoTokenizer.from_pretrained(tiny).encode("the lazy dog", add_special_tokens=False))
    assert [(s.content, s.output_len) for s in itertools.islice(data.draw(0, 100), 2)] == [("why?", expected)] * 2
    assert data.num_too_long == 1
    with pytest.raises(ConfigError, match="all 2 rows exceed the context of 5"):
        next(data.draw(0, 5))


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_a_gateways_failed_requests_and_embeddings_are_left_out_and_counted():
    served = {"at": "2024-01-01 00:00:01", "usage": {"in": 7, "out": 3}}
    others = [{"at": served["at"], "status": 429}, served | {"usage": {"in": 7}}, served | {"usage": None}]
    said = []
    found = dataset(lines(*others, served, *others), MAPPED, say=said.append)
    assert [(each.input_len, each.output_len) for each in found.replay(None, 1e9)] == [(7, 3)]
    assert "left out 6" in said[0]


@pytest.mark.parametrize("envelope", [None, "request", "body"])
def test_logged_requests_keep_what_they_asked_for_and_say_what_is_lost(envelope):
    asked = {"model": "sql-lora", "tools": [WEATHER], "chat_template_kwargs": {"Enable-Thinking": False}}
    chat = asked | {"messages": [{"role": "user", "content": "Rain?"}], "max_tokens": 3, "n": 2, "user": "u"}
    log = [({"input": "a text"}, {}), (chat, {}), (chat, {"usage": {"completion_tokens": 2}}), (chat, {"status": 500})]
    said = []
    text = lines(*(({envelope: request} if envelope else request) | about for request, about in log))
    samples = list(dataset(text, say=said.append).replay(None, 1e9))
    assert [(each.output_len, each.fields) for each in samples] == [(3, asked), (2, asked)]
    assert samples[0].input_len > 60
    assert "left out 2" in said[0] and "not replayed: n in 2." in said[1]


def test_a_logged_number_is_read_as_one_or_named_with_its_line():
    (sample,) = dataset(lines({"prompt": "a", "temperature": "0.5"}, {"prompt": "b", "status": 500.0})).replay(None)
    assert sample.fields == {"temperature": 0.5}
    with pytest.raises(ConfigError, match="data:3: temperature: "):
        dataset("prompt,temperature\na,1\nb,#DIV/0!\n")


def test_a_failed_request_may_be_malformed_and_an_unlimited_one_has_the_default_length():
    failed = [{"prompt": [1, 2], "status": 400}, {"prompt": "a", "status": "error"}]
    assert [length for *_, length in rows(lines(*failed, {"prompt": "a", "max_tokens": -1}))] == [16]
