"""What a recipe may say. The engine's sections are declared in engine/config/schema.py."""

import contextlib
import functools
import operator
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator

from tune.engine.config.knobs import Duration, Number, Section, Size, Whole, knob, parse_duration_s
from tune.engine.config.schema import EngineConfig, ServerConfig, pools_of
from tune.tuner.recipe.cluster import Cluster
from tune.tuner.recipe.external import PARAM_PREFIX, External, shell_line
from tune.tuner.recipe.slo import Slo
from tune.tuner.recipe.variables import Place, escaped

FORMAT_VERSION = 1


class Columns(Section):
    """Names in a CSV's header, or keys in JSONL, where `usage.prompt_tokens` reaches inside."""

    time: str | None = knob(None, "The column with a request's arrival: a date and time, or a number.")
    input_tokens: str | None = knob(None, "The column with the length of its prompt.")
    output_tokens: str | None = knob(None, "The column with the length of its answer.")
    prefix: str | None = knob(None, "The column with an id that requests with the same beginning share.")
    time_unit: Literal["s", "ms", "us", "ns"] | None = knob(None, "Of a time that is a number and does not show it.")
    date_order: Literal["dmy", "mdy"] | None = knob(None, "For dates such as 01/02/2026 that could be either.")


class Workload(Section):
    dataset: str = knob("random", "random, or the path of a file of prompts or of a trace.", min_length=1)
    input_len: Whole = knob(32, "Tokens in each prompt.", ge=1, le=10_000_000)
    output_len: Whole = knob(16, "Tokens in each answer; EOS is ignored.", ge=1, le=10_000_000)
    range_ratio: Number = knob(0.0, "Random lengths vary evenly by this share, up and down.", ge=0, lt=1)
    prefix_len: Whole = knob(
        0,
        "Further tokens that all random prompts start with; in a trace, the length of a shared prefix.",
        ge=0,
        le=10**7,
    )
    length_scale: Number = knob(1.0, "Multiplies all lengths but those of prompts given as text.", gt=0, le=100)
    columns: Columns = Field(default_factory=Columns)
    burstiness: Number = knob(
        1.0, "The shape of the Gamma gaps between arrivals: 1 is Poisson, less is burstier.", ge=0.01, le=1e6
    )

    @property
    def requests(self) -> str:
        """For people."""
        scale = f", lengths × {self.length_scale:g}" * (self.length_scale != 1)
        if self.dataset != "random":
            return self.dataset + scale
        spread = f" (± {self.range_ratio:.0%})" * bool(self.range_ratio)
        prefix = f"{self.prefix_len} shared and " * bool(self.prefix_len)
        return f"{prefix}{self.input_len} random tokens in, {self.output_len} out{spread}{scale}"

    def __str__(self) -> str:
        arrivals = "Poisson" if self.burstiness == 1 else f"Gamma (burstiness {self.burstiness:g})"
        return self.requests + f", {arrivals} arrivals" * (self.dataset == "random")


class Lifecycle(Section):
    grace_period: Duration = knob("30s", "How long requests may go on after SIGTERM or `tune down`.", live=True)
    drain_timeout: Duration = knob(
        "30m", "How long they may go on, on an engine that an update has replaced.", live=True
    )
    freeze_timeout: Duration = knob(
        "15s", "A process that does nothing for this long is killed and replaced.", live=True
    )
    max_restarts: Whole = knob(
        5, "The deployment gives up after this many restarts of a process in a row.", ge=0, le=1000, live=True
    )

    @field_validator("freeze_timeout")
    @classmethod
    def _outlasts_a_few_beats(cls, timeout: str) -> str:
        if parse_duration_s(timeout) < 2:
            raise ValueError("expected at least 2s")
        return timeout


class Autoscaling(Section):
    """The targets of a pool whose size is a range."""

    waiting_tokens: Whole = knob(4096, "The prompt tokens that may wait at a replica.", ge=1, live=True)
    usage: Number = knob(
        0.8, "The share of max_num_seqs, and of its cache, that a replica should use.", gt=0, le=1, live=True
    )
    ttft: Duration | None = knob(None, "The mean TTFT to keep to. By default it is half of an SLO's limit.", live=True)
    itl: Duration | None = knob(None, "The same for the time between tokens.", live=True)
    up_after: Duration = knob("15s", "How long a pool must be over a target to grow.", live=True)
    down_after: Duration = knob("2m", "How long it must be well under all of them to shrink.", live=True)


class Logs(Section):
    format: Literal["plain", "json"] = knob("plain", "json writes one object on each line.", live=True)
    requests: bool = knob(True, "Log a line for each request, with its id, status and times but no text.", live=True)
    max_size: Size = knob("10MiB", "The size at which the log is rotated.", live=True)
    keep: Whole = knob(3, "How many rotated files are kept.", ge=1, le=100, live=True)


class SearchConfig(Section):
    space: dict[str, Annotated[list[Any], Field(min_length=1)]] = knob(
        {},
        "The values to try for each knob, by dotted name. They replace that knob's default values; one value fixes it.",
    )


Verdict = Literal["pass", "fail", "inconclusive"]


class Fingerprints(Section):
    settings: str
    slo: str
    model: str
    server: str
    workload: str
    hardware: str


class Certificate(Section):
    """What `tune search` found out about the recipe that holds it."""

    verdict: Verdict
    qps: Number = Field(gt=0)
    requests: Whole = Field(ge=0)
    late_requests: Whole = Field(ge=0)
    confidence: Number = Field(gt=0, lt=1)
    slos: dict[str, Verdict] = Field(default_factory=dict)
    breaks_at_qps: Number | None = None
    times_observed_peak: Number | None = None
    date: str = ""
    fingerprints: Fingerprints


class Recipe(EngineConfig):
    version: Whole = knob(FORMAT_VERSION, "The version of the recipe format.", ge=1)
    name: str = knob(
        "model", "Names the deployment and the tuned recipe. By default it is the file's, or a recipe.yaml's folder's."
    )
    server: ServerConfig = Field(default_factory=ServerConfig, validate_default=True)
    cluster: Cluster = Field(default_factory=Cluster)
    lifecycle: Lifecycle = Field(default_factory=Lifecycle)
    autoscaling: Autoscaling = Field(default_factory=Autoscaling)
    logs: Logs = Field(default_factory=Logs)
    workload: Workload = Field(default_factory=Workload)
    slo: dict[str, Duration] = knob({}, "The latency targets of `tune search` and `tune ps`, such as {p99_e2e: 500ms}.")
    search: SearchConfig = Field(default_factory=SearchConfig)
    external: External | None = knob(None, "Another server to run in place of tune's engine.")
    certificate: Certificate | None = knob(None, "Written by `tune search`.")
    # Where a ${VARIABLE} stood: the text, and the value that it came to.
    _templates: dict[Place, tuple[str, object]] = PrivateAttr(default_factory=dict)
    _variables: dict[str, str] = PrivateAttr(default_factory=dict)

    @field_validator("name")
    @classmethod
    def _fits_a_file_name(cls, name: str) -> str:
        if not (0 < len(name) <= 100 and name[0].isalnum() and all(c.isalnum() or c in "._-" for c in name)):
            raise ValueError("expected up to 100 letters, digits, dots, dashes and underscores")
        return name

    @field_validator("server")
    @classmethod
    def _has_names_of_its_own(cls, server: ServerConfig, given: ValidationInfo) -> ServerConfig:
        if (lora := given.data.get("lora")) and (model := given.data.get("model")):
            for name in lora.adapters.keys() & (server.served_model_name or {model.name}):
                raise ValueError(f"{name} names both the model and one of lora.adapters")
        return server

    @field_validator("cluster")
    @classmethod
    def _fits_the_layout(cls, cluster: Cluster, given: ValidationInfo) -> Cluster:
        parallel, device = given.data.get("parallel"), given.data.get("device")
        pools = pools_of(parallel, split) if parallel and (split := given.data.get("disaggregation")) else []
        replicas = len({slot for pool in pools for slot in pool.slots})
        if parallel and pools and cluster.nodes > (stages := parallel.pipeline * replicas):
            raise ValueError(
                f"nodes is {cluster.nodes}, but the replicas' stages can fill only {stages}, "
                "since the ranks of parallel.tensor share a machine"
            )
        is_captured_on_cpus = (
            device and not device.enforce_eager and (device.type == "cpu" or device.backend == "native")
        )
        if parallel and parallel.in_lockstep > 1 and cluster.nodes > 1 and is_captured_on_cpus:
            raise ValueError("on the CPUs of several machines, parallel.expert needs device.enforce_eager=true")
        if device and cluster.launcher == "ray" and device.ids != "auto":
            raise ValueError("Ray chooses the GPUs, so device.ids goes only with the local launcher")
        return cluster

    @property
    def engine(self) -> EngineConfig:
        return EngineConfig(**{section: getattr(self, section) for section in EngineConfig.model_fields})

    @property
    def slos(self) -> list[Slo]:
        return [Slo.parse(name, limit) for name, limit in self.slo.items()]

    def get(self, dotted: str) -> Any:
        if self.external and dotted.startswith(PARAM_PREFIX):
            return self.external.values[dotted.removeprefix(PARAM_PREFIX)][0]
        section, name = dotted.split(".")
        return getattr(getattr(self, section), name)

    def changed(self, values: Mapping[str, object]) -> Self:
        """Returns a copy with other values for some dotted names."""
        data = self.model_dump(exclude_unset=True)
        for dotted, value in values.items():
            *sections, name = dotted.split(".")
            functools.reduce(lambda parent, key: parent.setdefault(key, {}), sections, data)[name] = value
        if "speculative" in data:
            data["speculative"].setdefault("method", "none")
        if "disaggregation" in data:
            data["disaggregation"].setdefault("prefill", 0)
        recipe = self.model_validate(data)
        recipe._templates, recipe._variables = self._templates, self._variables
        return recipe

    @property
    def variables(self) -> dict[str, str]:
        return self._variables

    def remember(self, templates: Mapping[Place, str], variables: dict[str, str]) -> None:
        data, self._variables = self.model_dump(mode="json"), variables
        self._templates = {place: (text, _at(data, place)) for place, text in templates.items()}

    def as_written(self, everything: bool = False) -> dict[str, Any]:
        """Returns the settings that were given, or else all, with each variable where its value has not changed."""
        values = self.model_dump(mode="json", exclude_unset=not everything)
        data: dict[str, Any] = escaped(values)
        for place, (text, value) in self._templates.items():
            with contextlib.suppress(LookupError, TypeError):  # a change has removed it
                if _at(values, place) == value:
                    _at(data, place[:-1])[place[-1]] = text
        return data

    def command_line(self, port: int | None = None) -> str | None:
        """Of an external server, for people. Variables stay unexpanded."""
        if not self.external:
            return None
        data = self.as_written(everything=True)
        written = self.external.model_copy(update={key: data["external"][key] for key in ("command", "env")})
        return shell_line(*written.filled(data["model"]["name"], self.server.host, port or self.server.port))


def _at(data: Any, place: Place) -> Any:
    return functools.reduce(operator.getitem, place, data)


def declared_knobs(root: type[Section] = Recipe, inside_optional: bool = False) -> dict[str, Any]:
    """Returns the pydantic field of every setting, by dotted name. A section that may be absent counts as one setting,
    unless `inside_optional`.
    """
    knobs: dict[str, Any] = {}
    for name, field in root.model_fields.items():
        kind = (get_args(field.annotation) or [field.annotation])[0] if inside_optional else field.annotation
        if isinstance(kind, type) and issubclass(kind, Section):
            knobs |= {f"{name}.{inner}": leaf for inner, leaf in declared_knobs(kind).items()}
        else:
            knobs[name] = field
    return knobs
