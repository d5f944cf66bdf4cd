"""Every setting of the engine and its server, declared once."""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator

from tune.engine.config import keywords
from tune.engine.config.knobs import (
    AnyReplicas,
    AutoBoolean,
    AutoCount,
    AutoIds,
    Duration,
    MemorySize,
    Replicas,
    Section,
    Size,
    Whole,
    describe,
    knob,
    memory_bytes,
)
from tune.engine.config.pools import Pool, Role, divide
from tune.engine.errors import ConfigError

_MOST_LORAS = 256


class ModelConfig(Section):
    name: str = knob(..., "A Hugging Face model id, or a folder with config.json and weights.", min_length=1)
    revision: str = knob("main", "The branch, tag or commit of a hub model.", min_length=1)
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = knob(
        "auto", "The type of the weights and the KV cache. auto is the checkpoint's, but on a GPU never float32."
    )
    quantization: Literal["none", "int8"] = knob(
        "none", "int8 rounds weights to 8 bits at load, and on a CPU also activations as they are used."
    )
    max_model_len: AutoCount = knob(
        "auto", "The most tokens in a prompt plus its answer. auto is the model's context, or what the cache holds."
    )
    load_format: Literal["auto", "dummy"] = knob("auto", "dummy makes up random weights, whose output is noise.")
    config: dict[str, Any] | None = knob(
        None,
        "With dummy weights, stands in for config.json: nothing is downloaded, and prompts must be token ids. "
        "It also sizes a plan where the model is out of reach.",
    )
    chat_template: str | None = knob(
        None, "Replaces the model's chat template: Jinja text, or the path of a file that holds it.", min_length=1
    )
    default_prompt: bool = knob(True, "Puts an embedding model's declared default prompt before each text.")
    trust_remote_code: bool = knob(False, "Lets a tokenizer run the Python files that come with the model.")


class DeviceConfig(Section):
    type: Literal["auto", "cpu", "cuda"] = knob(
        "auto", "The kind of device. auto is an NVIDIA GPU if there is one, unless backend or isa asks for the CPU."
    )
    ids: AutoIds = knob(
        "auto", "The GPUs for a machine's workers, such as [2, 3], among the visible ones. auto is the first."
    )
    backend: Literal["auto", "native", "triton", "reference"] = knob(
        "auto",
        "native is the C++ kernels, triton the GPU's, and reference plain torch. auto is the fastest that can run.",
    )
    isa: Literal["auto", "amx", "avx512_bf16", "avx512", "avx512bw", "avx2", "portable", "emulated"] = knob(
        "auto", "The instruction set of the native kernels. auto is the processor's best; emulated is for tests."
    )
    threads: AutoCount = knob(
        "auto", "Compute threads of a worker. auto shares out the physical cores within affinity and CPU quota."
    )
    enforce_eager: bool = knob(False, "Run op by op from Python instead of replaying the captured step.")
    compile: bool = knob(False, "On a GPU, let torch.compile tune the matmuls. A first start then takes minutes.")
    deterministic: bool = knob(
        False, "On a GPU, use slower kernels whose results do not depend on the batch. The native ones never do."
    )
    async_scheduling: AutoBoolean = knob(
        "auto", "Schedule a step while the one before it still runs. auto is true on a GPU."
    )

    @property
    def names_gpu(self) -> bool:
        return self.type == "cuda" or self.ids != "auto"

    @field_validator("type", mode="before")
    @classmethod
    def _has_no_number(cls, kind: object) -> object:
        if found := re.fullmatch(r"cuda:([0-9]{1,3})", str(kind)):
            raise ValueError(f"expected cuda, with device.ids=[{found[1]}]")
        return kind

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        conflicts = {
            "threads is more than 1024": self.threads != "auto" and self.threads > 1024,
            "ids names a GPU twice": self.ids != "auto" and len(set(self.ids)) < len(self.ids),
            "ids names a GPU, but type is cpu": self.ids != "auto" and self.type == "cpu",
            "the native backend runs on the CPU only": self.backend == "native" and self.names_gpu,
            "isa applies only to the native backend": self.isa != "auto"
            and (self.names_gpu or self.backend in ("triton", "reference")),
            "the reference backend cannot be deterministic": self.deterministic and self.backend == "reference",
            "compile applies only to the triton backend": self.compile and self.backend in ("native", "reference"),
            "compile chooses kernels by timing them, so it cannot be deterministic": self.compile
            and self.deterministic,
        }
        if conflict := next((text for text, holds in conflicts.items() if holds), None):
            raise ValueError(conflict)
        return self


class ParallelConfig(Section):
    tensor: Whole = knob(1, "The workers that share each layer. They lie on one machine.", ge=1, le=64)
    pipeline: Whole = knob(1, "The stages over which the layers are spread.", ge=1, le=64)
    data: Replicas = knob(
        1, "The replicas, each with tensor × pipeline workers. A range such as {min: 1, max: 4} follows the load."
    )
    expert: bool = knob(
        False, "Spread a mixture's experts over the replicas, which then step, fail and restart together."
    )
    layers: tuple[Annotated[Whole, Field(ge=1)], ...] = knob(
        (), "How many layers each stage gets, such as [16, 14]. By default they are spread evenly."
    )
    start_timeout: Duration = knob("20m", "How long the workers of a replica may take to meet and to load.")

    @property
    def workers(self) -> int:
        """Of one replica."""
        return self.tensor * self.pipeline

    @property
    def in_lockstep(self) -> int:
        """How many replicas step together."""
        return self.data if self.expert and isinstance(self.data, int) else 1

    @property
    def has_worker_processes(self) -> bool:
        """Or else a core has its one worker inside."""
        return self.workers * self.in_lockstep > 1

    @model_validator(mode="after")
    def _each_stage_has_layers(self) -> Self:
        if self.layers and len(self.layers) != self.pipeline:
            raise ValueError(f"layers needs one number for each stage, and pipeline is {self.pipeline}")
        if self.expert and (self.pipeline > 1 or not isinstance(self.data, int)):
            raise ValueError("expert needs a fixed number in data, and a pipeline of 1")
        return self


class CacheConfig(Section):
    memory: MemorySize = knob(
        "auto",
        "The size of a worker's KV cache, such as 2GiB, or a share. On a CPU that is of what the weights leave, for "
        "all workers together, and auto is 25%. On a GPU it is the worker's whole share of the card, and auto is 90% "
        "of what is free.",
        search=("50%", "75%"),
    )
    block_size: Whole = knob(
        16, "Tokens in a cache block; a multiple of 16.", ge=16, le=1024, multiple_of=16, search=(16, 32, 64)
    )
    prefix_caching: bool = knob(True, "Reuse the blocks of earlier requests that began with the same tokens.")
    offload: Literal["none", "store", "shared_storage"] = knob(
        "none", "A second tier that replicas share and that outlives an engine: a KV service, or a folder."
    )

    @model_validator(mode="after")
    def _a_second_tier_has_a_first(self) -> Self:
        if self.offload != "none" and not self.prefix_caching:
            raise ValueError("offload needs prefix_caching")
        return self


class DisaggregationConfig(Section):
    prefill: AnyReplicas = knob(0, "The replicas that only compute long prompts, or a range. 0 is no split.")
    decode: Replicas | None = knob(
        None, "The replicas that answer, or a range. By default it is what prefill leaves of parallel.data, or 1."
    )
    connector: Literal["store", "shared_storage"] | None = knob(
        None, "What carries KV between the pools. By default it is cache.offload, or else store."
    )
    prefill_tensor: Whole | None = knob(
        None, "The tensor size of a prefill replica, if not parallel.tensor. That waives exact tokens.", ge=1, le=64
    )
    min_prompt_tokens: Whole = knob(
        128, "A prompt with fewer uncached tokens goes straight to a decode replica.", ge=1, live=True
    )

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.model_fields_set and "prefill" not in self.model_fields_set:
            raise ValueError("prefill is missing: the number of prefill replicas, or 0")
        return self


class KvStoreConfig(Section):
    url: str | None = knob(
        None, "For store, a Valkey or Redis server, as redis://:PASSWORD@HOST:PORT. By default tune starts its own."
    )
    path: str | None = knob(None, "For shared_storage, the folder.", min_length=1)
    max_size: Size = knob("2GiB", "The size beyond which the least recently used entries are dropped.")
    timeout: Duration = knob("5s", "How long a transfer may take. What has not arrived by then is recomputed.")
    lease: Duration = knob("2m", "How long a prompt's entries are kept for a decode replica that does not come.")

    @property
    def max_bytes(self) -> int:
        return memory_bytes(self.max_size, 0)

    @model_validator(mode="after")
    def _has_a_known_url(self) -> Self:
        """It is checked here, since a field's error would show the password."""
        with contextlib.suppress(ValueError):
            if self.url is None or ((url := urlsplit(self.url)).scheme == "unix" and url.path):
                return self
            is_known = url.scheme in ("redis", "rediss", "valkey", "valkeys") and re.fullmatch("/?[0-9]*", url.path)
            if is_known and url.hostname and url.port != 0:
                return self
        raise ValueError("expected a url such as redis://HOST:PORT, rediss://HOST:PORT for TLS, or unix:///PATH")


class SchedulerConfig(Section):
    policy: Literal["fcfs", "priority"] = knob(
        "fcfs", "fcfs serves in order of arrival; priority serves a lower `priority` first.", live=True
    )
    max_num_seqs: Whole = knob(
        64,
        "The most requests that run at once in a replica.",
        ge=1,
        le=4096,
        search=(4, 8, 16, 32, 64, 128, 256),
        live=True,
    )
    max_num_batched_tokens: Whole = knob(
        512,
        "The token budget of one step.",
        ge=1,
        le=65536,
        search=(8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 2048),
        live=True,
    )
    long_prefill_token_threshold: Whole = knob(
        0,
        "The most tokens that one request gets in a step; 0 is no limit.",
        ge=0,
        search=(0, 8, 16, 32, 64, 128, 256),
        live=True,
    )
    max_queue: Whole = knob(
        1024, "The answers that may wait beyond max_num_seqs; then HTTP requests get a 503.", ge=0, live=True
    )


class SpeculativeConfig(Section):
    method: Literal["none", "ngram", "draft", "eagle", "medusa"] = knob(
        "none", "What guesses the next tokens: earlier text, a small model, or heads. eagle includes EAGLE-3."
    )
    model: str | None = knob(None, "The hub id or folder of the draft model or the heads.", min_length=1)
    revision: str = knob("main", "Their branch, tag or commit on the hub.", min_length=1)
    num_speculative_tokens: Whole = knob(4, "The most tokens that a request drafts in a step.", ge=1, le=32)
    prompt_lookup_min: Whole = knob(2, "With ngram, the fewest last tokens that must match.", ge=1, le=16)
    prompt_lookup_max: Whole = knob(4, "With ngram, the most that are tried.", ge=1, le=16)
    acceptance: Literal["match", "rejection"] = knob(
        "match", "match keeps a seeded request's tokens. rejection accepts a little more, and keeps the distribution."
    )
    adaptive: bool = knob(True, "Draft only as much as pays. false always drafts the most.")

    @property
    def has_model(self) -> bool:
        return self.method in ("draft", "eagle", "medusa")

    @property
    def most_drafts(self) -> int:
        return 0 if self.method == "none" else self.num_speculative_tokens

    @property
    def rejects(self) -> bool:
        """An n-gram's drafts are certain, and for those the two ways to accept are the same."""
        return self.acceptance == "rejection" and self.has_model

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.model_fields_set and "method" not in self.model_fields_set:
            raise ValueError("method is missing: ngram, draft, eagle, medusa or none")
        if self.has_model and not self.model:
            raise ValueError(f"the method {self.method} needs speculative.model")
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        return self


class LoraConfig(Section):
    adapters: dict[Annotated[str, Field(min_length=1, max_length=200)], Annotated[str, Field(min_length=1)]] = knob(
        {}, "PEFT adapters, as a name for requests' `model` and a hub id or folder.", live=True
    )
    max_loras: AutoCount = knob(
        "auto", "How many different adapters run at once; others wait. auto is 4, or no room if none is listed."
    )
    max_lora_rank: Whole = knob(64, "The highest rank that there is room for.", ge=1, le=512)

    @property
    def slots(self) -> int:
        return keywords.AUTO_LORAS * bool(self.adapters) if self.max_loras == "auto" else self.max_loras

    @model_validator(mode="after")
    def _is_within_limits(self) -> Self:
        if self.slots > _MOST_LORAS:
            raise ValueError(f"max_loras is at most {_MOST_LORAS}")
        return self


# A worker's buffers are sized for these at its start, so without a restart they cannot rise above what they were then.
CEILINGS = ("scheduler.max_num_seqs", "scheduler.max_num_batched_tokens")


class ServerConfig(Section):
    host: str = knob("127.0.0.1", "The address to listen on.", min_length=1)
    port: Whole = knob(8000, "The port to listen on; 0 takes a free one.", ge=0, le=65535)
    api_servers: Whole = knob(1, "The processes that accept on that port.", ge=1, le=64)
    served_model_name: tuple[str, ...] = knob((), "The names that requests use for the model, if not model.name.")
    ssl_certfile: str | None = knob(None, "A certificate chain in PEM; the server then speaks HTTPS.", min_length=1)
    ssl_keyfile: str | None = knob(None, "Its private key, unless that is in the same file.", min_length=1)
    allowed_origins: tuple[str, ...] = knob((), "The origins whose web pages may call the API (CORS); * is any.")
    allowed_hosts: tuple[str, ...] = knob(
        (), "The names that a proxy may pass on in the Host header, beside the server's own; * is any."
    )
    client_timeout: Duration = knob(
        "75s",
        "A connection is closed once its client has been idle, sent no whole request or read nothing for this long.",
    )

    @model_validator(mode="after")
    def _a_key_has_a_certificate(self) -> Self:
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ValueError("ssl_keyfile needs ssl_certfile")
        return self

    @field_validator("allowed_origins")
    @classmethod
    def _are_origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+", origin) for origin in origins):
            raise ValueError("expected * or origins such as https://example.com, in lower case and without a path")
        return origins

    @field_validator("allowed_hosts")
    @classmethod
    def _are_hosts(cls, hosts: tuple[str, ...]) -> tuple[str, ...]:
        if not all(re.fullmatch(r"\*|[a-z0-9_.-]+|[0-9a-f]*(:[0-9a-f]*){2,7}", host.lower()) for host in hosts):
            raise ValueError("expected * or names such as llm.example.com, without a scheme, a port or a path")
        return tuple(host.lower().removesuffix(".") for host in hosts)

    @field_validator("served_model_name", "allowed_origins", "allowed_hosts", mode="before")
    @classmethod
    def _one_name_needs_no_list(cls, names: object) -> object:
        return [names] if isinstance(names, str) else names


# The sizes of the pools, whose change leaves a replica as it is.
SIZES = ("parallel.data", "disaggregation.prefill", "disaggregation.decode")


def pools_of(parallel: ParallelConfig, split: DisaggregationConfig) -> list[Pool]:
    return divide(parallel.data, split.prefill, split.decode, parallel.tensor, split.prefill_tensor or parallel.tensor)


def _connector(cache: CacheConfig, split: DisaggregationConfig) -> str | None:
    return cache.offload if cache.offload != "none" else (split.connector or "store") if split.prefill else None


class EngineConfig(Section):
    model: ModelConfig
    device: DeviceConfig = Field(default_factory=DeviceConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    cache: CacheConfig = Field(default_factory=CacheConfig)
    scheduler: SchedulerConfig = Field(default_factory=SchedulerConfig)
    lora: LoraConfig = Field(default_factory=LoraConfig)
    speculative: SpeculativeConfig = Field(default_factory=SpeculativeConfig)
    disaggregation: DisaggregationConfig = Field(default_factory=DisaggregationConfig)
    kv_store: KvStoreConfig = Field(default_factory=KvStoreConfig, validate_default=True)

    @property
    def pools(self) -> list[Pool]:
        return pools_of(self.parallel, self.disaggregation)

    @property
    def slots(self) -> list[ParallelConfig]:
        """The shape of each replica that there is room for."""
        shapes = {
            slot: self.parallel.model_copy(update={"tensor": pool.tensor}) for pool in self.pools for slot in pool.slots
        }
        return [shapes[slot] for slot in range(len(shapes))]

    @property
    def first_roles(self) -> dict[int, Role]:
        """By slot, of the replicas that a deployment starts with."""
        return {slot: pool.role for pool in self.pools for slot in pool.slots[: pool.min]}

    @property
    def frees_windows(self) -> bool:
        """KV transfer and EAGLE's own cache need every block of a request."""
        return not self.connector and self.speculative.method != "eagle"

    @property
    def autoscales(self) -> bool:
        return any(pool.min < pool.max for pool in self.pools)

    @property
    def most_open_answers(self) -> int:
        return len(self.slots) * self.scheduler.max_num_seqs + self.scheduler.max_queue

    @property
    def num_workers(self) -> int:
        return sum(shape.workers for shape in self.slots)

    @property
    def connector(self) -> str | None:
        return _connector(self.cache, self.disaggregation)

    @property
    def needs_own_store(self) -> bool:
        return self.connector == "store" and not self.kv_store.url

    def of_slot(self, slot: int) -> Self:
        """As that replica sees it: with its own tensor size, and the other pool's in prefill_tensor."""
        if (own := self.slots[slot]) == self.parallel:
            return self
        split = self.disaggregation.model_copy(update={"prefill_tensor": self.parallel.tensor})
        return self.model_copy(update={"parallel": own, "disaggregation": split})

    def with_store_at(self, url: str | None) -> Self:
        return self.model_copy(update={"kv_store": self.kv_store.model_copy(update={"url": url})}) if url else self

    @property
    def max_draws(self) -> int:
        """In one step."""
        limits = self.scheduler
        drafting = min(limits.max_num_seqs * (1 + self.speculative.most_drafts), limits.max_num_batched_tokens)
        return max(limits.max_num_seqs, drafting)

    @field_validator("device")
    @classmethod
    def _fits_the_model(cls, device: DeviceConfig, given: ValidationInfo) -> DeviceConfig:
        if device.compile and (model := given.data.get("model")) and model.quantization == "int8":
            raise ValueError("compile tunes torch's matmuls, which model.quantization=int8 does not use")
        return device

    @field_validator("disaggregation")
    @classmethod
    def _fits_the_rest(cls, split: DisaggregationConfig, given: ValidationInfo) -> DisaggregationConfig:
        if parallel := given.data.get("parallel"):
            pools_of(parallel, split)
            if parallel.expert and (split.prefill or split.decode):
                raise ValueError("it cannot be combined with parallel.expert")
        if (cache := given.data.get("cache")) and split.prefill:
            if not cache.prefix_caching:
                raise ValueError("it needs cache.prefix_caching")
            if split.connector and cache.offload not in ("none", split.connector):
                raise ValueError(f"connector is {split.connector} and cache.offload is {cache.offload}; choose one")
        return split

    @field_validator("kv_store")
    @classmethod
    def _fits_the_connector(cls, store: KvStoreConfig, given: ValidationInfo) -> KvStoreConfig:
        cache, split = given.data.get("cache"), given.data.get("disaggregation")
        connector = _connector(cache, split) if cache and split else None
        if connector == "shared_storage" and (store.url or not store.path):
            raise ValueError("shared_storage needs a folder in kv_store.path, and no url")
        if connector == "store" and store.path:
            raise ValueError("path goes with shared_storage, and the connector is store")
        return store

    @classmethod
    def of(cls, model: "str | os.PathLike[str] | EngineConfig", knobs: Mapping[str, object]) -> "EngineConfig":
        """Builds a config from a model or another config, and knobs as `LLM` takes them."""
        sections: dict[str, Any] = {name: field.annotation for name, field in EngineConfig.model_fields.items()}
        data = (
            model.model_dump(include=set(sections))
            if isinstance(model, EngineConfig)
            else {"model": {"name": os.fspath(model)}}
        )
        keywords.put(knobs, data, {name: kind.model_fields for name, kind in sections.items()})
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise ConfigError("; ".join(f"{e['loc'][-1]}: {describe(e)}" for e in error.errors())) from None
