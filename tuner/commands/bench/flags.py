"""The groups of flags that the bench commands share. Where `vllm bench` has a flag, its name works here."""

import dataclasses
import functools
import inspect
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tune.engine.errors import ConfigError


def _option(panel: str, help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel=panel, **settings)


_workload = functools.partial(_option, "Workload")
_server = functools.partial(_option, "Server")
_figures = functools.partial(_option, "Figures")
_output = functools.partial(_option, "Output")

DatasetName = Literal["random", "sharegpt", "burstgpt", "custom", "azure", "mooncake"]
# One limit of --goodput, such as ttft:200.
GOODPUT_PAIR = re.compile(r"(ttft|tpot|itl|e2el?):(\d+\.?\d*)")


@dataclass(frozen=True, kw_only=True)
class WorkloadFlags:
    """The flags that say which requests to send."""

    model: Annotated[str | None, _workload("The model, if not the recipe's.")] = None
    tokenizer: Annotated[str | None, _workload("Measures a file's texts. The default is the model's.")] = None
    dataset_name: Annotated[DatasetName | None, _workload("As in vLLM. A file's format is recognised without it.")] = (
        None
    )
    dataset_path: Annotated[str | None, _workload("A file of prompts, or a trace.", metavar="FILE")] = None
    input_len: Annotated[int | None, _workload("Tokens in a prompt.", "--input-len", "--random-input-len")] = None
    output_len: Annotated[int | None, _workload("Tokens in an answer.", "--output-len", "--random-output-len")] = None
    random_range_ratio: Annotated[float | None, _workload("Lengths vary by this share, up and down.")] = None
    random_prefix_len: Annotated[int | None, _workload("Further tokens that all prompts start with.")] = None
    seed: Annotated[int, _workload("Seeds arrivals and lengths. Prompts are always fresh.", min=0, max=2**31)] = 0

    def overrides(self) -> list[str]:
        """Returns the flags that were given as a recipe's KEY=VALUE overrides."""
        if self.dataset_name not in (None, "random") and self.dataset_path is None:
            raise ConfigError(f"--dataset-name {self.dataset_name} needs --dataset-path")
        values = {
            "dataset": "random" if self.dataset_name == "random" else self.dataset_path,
            "input_len": self.input_len,
            "output_len": self.output_len,
            "range_ratio": self.random_range_ratio,
            "prefix_len": self.random_prefix_len,
        }
        given = {key: value for key, value in values.items() if value is not None}
        return [f"workload.{key}={json.dumps(value, ensure_ascii=False)}" for key, value in given.items()]


@dataclass(frozen=True, kw_only=True)
class ServerFlags:
    """The flags that say which server to send to, and for how long."""

    base_url: Annotated[
        str | None,
        _server("Any OpenAI-compatible server. The default is the running deployment, else a new one.", metavar="URL"),
    ] = None
    host: Annotated[str | None, _server("With --port, another way to give the URL.")] = None
    port: Annotated[int | None, _server("8000 if only --host is given.", min=1, max=65535)] = None
    served_model_name: Annotated[str | None, _server("The model's name in requests.")] = None
    backend: Annotated[Literal["openai", "vllm", "openai-chat"] | None, _server("openai-chat uses the chat route.")] = (
        None
    )
    endpoint: Annotated[str | None, _server("The route, such as /v1/chat/completions.")] = None
    ignore_eos: Annotated[bool, _server("Ask for answers of full length; not every server takes that.")] = True
    burstiness: Annotated[float | None, _server("1 is Poisson, less is burstier. The default is the recipe's.")] = None
    max_concurrency: Annotated[int | None, _server("The most requests that are open at once.", min=1)] = None
    num_prompts: Annotated[int | None, _server("Send this many, instead of for a time.", min=1, max=10**6)] = None
    duration: Annotated[
        str | None, _server("How long to send. The default is 30s, and in a sweep 10s a rate.", metavar="TIME")
    ] = None
    drain: Annotated[str, _server("How long to wait for the last answers.", metavar="TIME")] = "30s"
    num_warmups: Annotated[int, _server("Requests that go first and are not counted.", min=0)] = 1

    @property
    def url(self) -> str | None:
        """The server that --base-url, or --host and --port, name; None if none of them is given."""
        if self.base_url:
            return self.base_url
        if not (self.host or self.port):
            return None
        host = self.host or "127.0.0.1"
        if ":" in host:  # IPv6
            host = f"[{host}]"
        return f"http://{host}:{self.port or 8000}"


@dataclass(frozen=True, kw_only=True)
class FigureFlags:
    """The flags that say which statistics to report, and which limits to compare them with."""

    slo: Annotated[
        list[str] | None, _figures("A target such as p99_e2e=500ms; a miss exits with 3.", metavar="STAT_METRIC=TIME")
    ] = None
    goodput: Annotated[
        list[str] | None, _figures("Limits for each request, such as ttft:200 tpot:50.", metavar="METRIC:MS")
    ] = None
    percentile_metrics: Annotated[str, _figures("The rows of the table.")] = "ttft,tpot,itl,max_itl,e2el"
    metric_percentiles: Annotated[str, _figures("The percentiles of the table.")] = "90,99"


@dataclass(frozen=True, kw_only=True)
class OutputFlags:
    """The flags that say where a result goes."""

    json: Annotated[bool, _output("Print only JSON on stdout.", "--json")] = False
    report: Annotated[Path | None, _output("Write one HTML page that needs no network.", metavar="FILE.html")] = None
    save_result: Annotated[bool, _output("Write the JSON to a file.", "--save-result")] = False
    save_detailed: Annotated[bool, _output("Add each served request to the JSON.", "--save-detailed")] = False
    result_dir: Annotated[Path | None, _output("The folder of the JSON file.")] = None
    result_filename: Annotated[
        Path | None, _output("The name of the JSON file; implies --save-result.", "--result-filename", "--output-json")
    ] = None


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Lets a Typer command take dataclasses of flags.

    Typer is shown each field as a parameter of its own, and the command is called with the dataclasses.
    """
    parameters = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }
    flat = [parameter for name, parameter in parameters.items() if name not in groups]
    flat += [field for group in groups.values() for field in inspect.signature(group).parameters.values()]

    def regrouped(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field.name: values.pop(field.name) for field in dataclasses.fields(group)})
        command(**values)

    regrouped.__name__ = command.__name__
    regrouped.__doc__ = command.__doc__
    regrouped.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    regrouped.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    return regrouped
