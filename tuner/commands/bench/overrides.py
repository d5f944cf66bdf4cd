"""Turns a bench command's flags into settings of the recipe's workload. vLLM's datasets are defined here."""

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from tune.engine.errors import ConfigError
from tune.tuner.commands.bench.flags import DatasetFlags, WorkloadFlags
from tune.tuner.recipe.schema import Task, declared_knobs
from tune.tuner.recipe.variables import escaped

Settings = dict[str, Any]  # by key within `workload`; None is a flag that was not given

_GENERATED = ("random", "random-rerank", "prefix_repetition", "sonnet")
_IN_A_FILE = ("sharegpt", "burstgpt", "custom", "spec_bench", "speed_bench", "hf", "timed_trace", "azure", "mooncake")
_WITH_MEDIA = ("random-mm", "custom_audio", "custom_image")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")
_TIME_UNITS = {1.0: "s", 1e-3: "ms", 1e-6: "us", 1e-9: "ns"}
_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")


def overrides_of(flags: WorkloadFlags, task: Task | None) -> list[str]:
    """Returns the flags that were given as KEY=VALUE overrides. `task` is what the server's flags ask for, if any."""
    settings: Settings = {
        "task": task,
        "dataset": _dataset(flags),
        "input_len": flags.input_len,
        "output_len": _first(flags.output_len, flags.random_output_len),
        "range_ratio": flags.random_range_ratio,
        "prefix_len": flags.random_prefix_len,
        "batch_size": flags.random_batch_size,
        "shuffle": False if flags.disable_shuffle else None,
    }
    settings |= {key: value for key, value in _of_the_dataset(flags).items() if value is not None}
    given = {key: value for key, value in settings.items() if value is not None}
    given |= {f"extra_body.{name}": escaped(value) for name, value in _request_fields(flags).items()}
    return [f"workload.{key}={json.dumps(value, ensure_ascii=False)}" for key, value in given.items()]


def notes_on(flags: WorkloadFlags) -> Iterator[str]:
    """Says where a run is not what the same flags would make in vLLM, and which of them have no effect."""
    for field in dataclasses.fields(DatasetFlags):
        dataset = next((name for name in (*_GENERATED, *_IN_A_FILE) if field.name.startswith(f"{name}_")), None)
        if getattr(flags, field.name) is None or dataset in (None, "random", flags.dataset_name):
            continue
        complaint = f"--{field.name.replace('_', '-')} goes with --dataset-name {dataset}"
        if flags.dataset_name is None:
            raise ConfigError(complaint)
        yield f"{complaint}, so it has no effect here, as in vLLM."
    if flags.dataset_name == "sonnet":
        yield "The prompts are random tokens of these lengths, in place of the sonnet's lines."
    if flags.dataset_name == "hf" and not _first(flags.hf_output_len, flags.output_len):
        yield "Answers have the file's lengths, or else workload.output_len; --hf-output-len sets another."


def wants_chat_template(flags: WorkloadFlags) -> bool:
    """Says whether the dataset's prompts are questions, which vLLM would put in the model's chat template."""
    has_questions = flags.dataset_name in ("spec_bench", "speed_bench", "hf") or bool(flags.chat_template_kwargs)
    return has_questions and not flags.skip_chat_template


def pairs_of(flag: str, words: Sequence[str] | None) -> dict[str, str]:
    """Reads the KEY=VALUE words of --header or --metadata. An error repeats no value, since one may be secret."""
    pairs = {}
    for word in words or ():
        key, has_value, value = word.partition("=")
        if not has_value or ("." in key and key in declared_knobs()):
            raise ConfigError(
                f"{flag} takes all words after it as KEY=VALUE; name the recipe and its settings before it"
            )
        pairs[key.strip()] = value.strip()
    return pairs


def headers_of(words: Sequence[str] | None) -> dict[str, str]:
    """Reads --header. Names get the usual capitals, so that each replaces the client's own header of that name."""
    headers = {name.title(): value for name, value in pairs_of("--header", words).items()}
    for name, value in headers.items():
        if not (_HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable()):
            raise ConfigError("--header: expected NAME=VALUE, in printable ASCII")
        if name in ("Content-Length", "Transfer-Encoding"):
            raise ConfigError(f"--header cannot set {name}, which follows from each request")
    return headers


def _dataset(flags: WorkloadFlags) -> str | None:
    name = flags.dataset_name
    path = flags.dataset_path
    if name in _GENERATED:
        return "random"
    if name is None:
        return path
    if name in _WITH_MEDIA:
        raise ConfigError(f"--dataset-name {name} is not supported: tune sends only text")
    if name not in _IN_A_FILE:
        raise ConfigError(f"--dataset-name {name}: expected one of {', '.join((*_GENERATED, *_IN_A_FILE))}")
    if path is None:
        raise ConfigError(f"--dataset-name {name} needs --dataset-path")
    if name == "hf" and not os.path.isfile(os.path.expanduser(path)):
        raise ConfigError(
            f"--dataset-path {path} is no file, and tune does not fetch datasets from the hub. Save its rows as JSONL, "
            "as with load_dataset(NAME, split=SPLIT).to_json(FILE), and give that file"
        )
    if name == "speed_bench" and os.path.isdir(os.path.expanduser(path)):
        return os.path.join(path, f"{flags.speed_bench_dataset_subset or 'qualitative'}.jsonl")
    return path


def _of_the_dataset(flags: WorkloadFlags) -> Settings:
    """Returns the settings that a dataset's own flags give. The numbers are vLLM's defaults."""
    match flags.dataset_name:
        case "sharegpt":
            return _answers_of(_first(flags.sharegpt_output_len, flags.output_len))
        case "hf":
            return _answers_of(_first(flags.hf_output_len, flags.output_len))
        case "custom":
            length = _first(flags.custom_output_len, flags.output_len)
            return {} if length == -1 else _answers_of(length)  # -1 asks for each row's own
        case "spec_bench":
            length = _first(flags.spec_bench_output_len, flags.output_len, 256)
            return _answers_of(length) | {"columns.text": "turns", "category": flags.spec_bench_category}
        case "speed_bench":
            length = _first(flags.speed_bench_output_len, flags.output_len, 4096)
            return _answers_of(length) | {"columns.text": "messages", "category": flags.speed_bench_category}
        case "prefix_repetition":
            return {
                "prefix_len": _first(flags.prefix_repetition_prefix_len, 256),
                "input_len": _first(flags.prefix_repetition_suffix_len, 256),
                "num_prefixes": _first(flags.prefix_repetition_num_prefixes, 10),
                "output_len": _first(flags.prefix_repetition_output_len, flags.output_len, 128),
            }
        case "sonnet":
            return _sonnet(flags)
        case "timed_trace":
            return _timed_trace(flags)
        case "random-rerank":
            return _random_pairs(flags)
    return {}


def _answers_of(length: int | None) -> Settings:
    return {} if length is None else {"output_len": length, "fixed_output_len": True}


def _sonnet(flags: WorkloadFlags) -> Settings:
    prompt_len = _first(flags.sonnet_input_len, flags.input_len, 550)
    prefix_len = _first(flags.sonnet_prefix_len, 200)
    if prompt_len <= prefix_len:
        raise ConfigError(f"--sonnet-input-len includes --sonnet-prefix-len, so it must be above {prefix_len}")
    output_len = _first(flags.sonnet_output_len, flags.output_len, 150)
    return {"prefix_len": prefix_len, "input_len": prompt_len - prefix_len, "output_len": output_len}


def _timed_trace(flags: WorkloadFlags) -> Settings:
    unit = _TIME_UNITS.get(_first(flags.timed_trace_sec_multiplier, 1.0))
    if unit is None:
        raise ConfigError("--timed-trace-sec-multiplier is a unit: 1, 0.001, 1e-6 or 1e-9. --speed changes the pace")
    columns = {
        "time": flags.timed_trace_label_timestamp or "timestamp",
        "input_tokens": flags.timed_trace_label_input_length or "input_length",
        "output_tokens": flags.timed_trace_label_output_length or "output_length",
        "prefix": flags.timed_trace_label_hash_ids or "hash_ids",
        "block_len": _first(flags.timed_trace_chunk_hash_size, 16),
        "time_unit": unit,
    }
    return {"columns": columns}


def _random_pairs(flags: WorkloadFlags) -> Settings:
    """The input's length is a pair's: half for the query, and the rest for the document, less a separator each.

    An embedding model reads each text by itself. Each then has the whole length, and the query counts in the batch.
    """
    batch_size = _first(flags.random_batch_size, 1)
    if flags.no_reranker:
        return {"task": "rerank", "batch_size": max(1, batch_size - 1), "query_len": flags.input_len}
    settings: Settings = {"task": "rerank", "batch_size": batch_size}
    if flags.input_len:
        query_len = max(1, flags.input_len // 2 - 1)
        settings |= {"query_len": query_len, "input_len": max(1, flags.input_len - query_len - 1)}
    return settings


def _request_fields(flags: WorkloadFlags) -> dict[str, Any]:
    """--extra-body beats the other flags, as in vLLM."""
    fields = {name: getattr(flags, name) for name in (*_SAMPLING, "logprobs") if getattr(flags, name) is not None}
    if flags.chat_template_kwargs:
        fields["chat_template_kwargs"] = _json_object("--chat-template-kwargs", flags.chat_template_kwargs)
    return fields | _json_object("--extra-body", flags.extra_body or "{}")


def _json_object(flag: str, text: str) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{flag}: not valid JSON: {error}") from None
    if not isinstance(fields, dict) or not all(name.replace("-", "_").isidentifier() for name in fields):
        raise ConfigError(f"""{flag}: expected a JSON object of fields, such as '{{"top_k": 20}}'""")
    return fields


def _first(*values: Any) -> Any:
    """Returns the first value that was given. Unlike `or`, it keeps a 0, which the recipe may then refuse."""
    return next((value for value in values if value is not None), None)
