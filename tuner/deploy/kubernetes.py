"""`tune export k8s`: manifests that run a recipe, with one pod for each of its machines."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from tune.engine.config.cache_memory import is_size
from tune.engine.config.knobs import memory_bytes, parse_duration_s
from tune.engine.errors import ConfigError
from tune.engine.models.footprint import Footprint
from tune.engine.models.loading import hub
from tune.engine.models.spec.shard import Shard
from tune.engine.protocol import Json
from tune.engine.runtime.children import API_KEY_VARIABLE, SECRET_VARIABLE
from tune.engine.runtime.nodes import worker_locations
from tune.tuner.deploy.plan.layout import PROCESS_BYTES, footprints_of, store_bytes
from tune.tuner.recipe import files, passwords
from tune.tuner.recipe.cluster import HEAD_PORT
from tune.tuner.recipe.fingerprints import digest
from tune.tuner.recipe.schema import Recipe

_RECIPE_FOLDER = "/etc/tune"
_DATA_FOLDER = "/data"
_DATA_SUBFOLDERS = {"TUNE_HOME": "tune", "HF_HOME": "huggingface"}
_PASSWORD_VARIABLE = "KV_STORE_PASSWORD"
# A pod must state what it reserves, so a CPU worker gets these where the recipe leaves them to the machine.
_DEFAULT_THREADS = 4
_DEFAULT_CACHE_MEMORY = "2GiB"
_HOST_BYTES_PER_GPU = 8 << 30
_HEADROOM = 1.1  # on the estimates of memory and disk
_OTHER_DISK_BYTES = 2 << 30  # for logs, compiled kernels and adapters
_PRE_STOP_S = 5  # a pod that is told to stop still gets new connections for a moment
_EXIT_S = 10  # beyond the grace period, for the processes to end
_DOWNLOAD_S = 3600  # what the startup probe allows for downloading the model
_STARTUP_PROBE_S = 5


@dataclass(frozen=True)
class KubernetesExport:
    """The manifests as one YAML text, and notes for the user on what they still need."""

    text: str
    notes: list[str]


def export(recipe: Recipe, image: str, on_gpus: bool | None) -> KubernetesExport:
    """With `on_gpus` None, the pods get GPUs if the recipe asks for them."""
    if recipe.external or recipe.cluster.launcher == "ray":
        raise ConfigError("the manifests run tune's own engine, without Ray; use cluster.nodes for several machines")
    if not re.fullmatch(r"[\w][\w./:@-]{0,500}", image):
        raise ConfigError(f"--image {image!r:.80} is no image's name")
    if on_gpus is None:
        on_gpus = recipe.device.names_gpu or recipe.device.backend == "triton"
    recipe = _without_password(recipe)
    pod_recipe = _pod_recipe(recipe, on_gpus)
    builder = _ManifestBuilder(
        recipe=pod_recipe, footprints=_footprints(pod_recipe, on_gpus), image=image, on_gpus=on_gpus
    )
    text = yaml.safe_dump_all(builder.manifests(), sort_keys=False, allow_unicode=True)
    return KubernetesExport(text, _notes(recipe, builder))


def _without_password(recipe: Recipe) -> Recipe:
    """Replaces a password in kv_store.url with a variable, so that it comes from the Secret and not the ConfigMap."""
    url = recipe.as_written().get("kv_store", {}).get("url") or ""
    changed = passwords.with_variable(url, _PASSWORD_VARIABLE)
    if changed == url:
        return recipe
    setting = f"kv_store.url={changed}"
    return files.parse(files.dump(recipe), "the recipe", recipe.variables | {_PASSWORD_VARIABLE: "unknown"}, setting)


def _pod_recipe(recipe: Recipe, on_gpus: bool) -> Recipe:
    """Adapts a recipe to a pod, which sees only its own devices and must state what it reserves."""
    changes: Json = {"server.host": "0.0.0.0", "server.port": recipe.server.port or 8000}
    changes |= {"device.type": "cuda" if on_gpus else "cpu", "device.ids": "auto"}
    if not on_gpus and recipe.device.threads == "auto":
        changes["device.threads"] = _DEFAULT_THREADS
    if not on_gpus and not is_size(recipe.cache.memory):
        changes["cache.memory"] = _DEFAULT_CACHE_MEMORY
    if recipe.cluster.nodes > 1:
        changes |= {"cluster.interface": "eth0", "cluster.address": None}
    try:
        return recipe.changed(changes)
    except ValueError:
        raise ConfigError(f"--{'gpu' if on_gpus else 'cpu'} does not go with the recipe's device settings") from None


def _footprints(recipe: Recipe, on_gpus: bool) -> list[list[Footprint]]:
    """Sizes each worker of each replica. With model.config, that needs no access to a gated model."""
    states_sizes = recipe.model.config and not hub.is_gguf(recipe.model.name)
    sized = recipe.changed({"model.load_format": "dummy"}) if states_sizes else recipe
    return footprints_of(sized, hub.locate(sized.model, weights=False), on_gpus)


def _required_secrets(recipe: Recipe) -> list[str]:
    """Returns the variables that the deployment's Secret must hold."""
    variables = sorted(recipe.variables)
    return [SECRET_VARIABLE, *variables] if recipe.cluster.nodes > 1 else variables


@dataclass(frozen=True, kw_only=True)
class _ManifestBuilder:
    """Builds the Kubernetes objects for a recipe that has been adapted to pods."""

    recipe: Recipe
    footprints: list[list[Footprint]]
    image: str
    on_gpus: bool

    @property
    def name(self) -> str:
        """The recipe's name as a DNS label, short enough for the labels that Kubernetes derives from it."""
        name = re.sub(r"[^a-z0-9]+", "-", self.recipe.name.lower()).strip("-")
        return (name if name[:1].isalpha() else f"tune-{name}")[:40].rstrip("-")

    def manifests(self) -> list[Json]:
        ports = [{"name": "http", "port": self.recipe.server.port, "targetPort": "http"}]
        config_map = self._object("v1", "ConfigMap", self.name, data={"recipe.yaml": files.dump(self.recipe)})
        service = self._object("v1", "Service", self.name, spec={"selector": self._labels("head"), "ports": ports})
        workloads = self._one_machine() if self.recipe.cluster.nodes == 1 else self._several_machines()
        return [config_map, service, *workloads]

    def _one_machine(self) -> list[Json]:
        spec = self._workload_spec("head", 1, self._head_container())
        # A second pod beside the old one might wait for GPUs forever.
        spec["strategy"] = {"type": "Recreate" if self.on_gpus else "RollingUpdate"}
        return [self._object("apps/v1", "Deployment", self.name, spec=spec)]

    def _several_machines(self) -> list[Json]:
        head_name = f"{self.name}-head"
        join_service = {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,  # the head is not ready until its nodes have joined
            "selector": self._labels("head"),
            "ports": [{"name": "cluster", "port": HEAD_PORT}],
        }
        head = self._workload_spec("head", 1, self._head_container())
        head["serviceName"] = head_name
        node_container = self._node_container(f"{head_name}:{HEAD_PORT}")
        nodes = self._workload_spec("node", self.recipe.cluster.nodes - 1, node_container)
        nodes |= {"serviceName": head_name, "podManagementPolicy": "Parallel", "ordinals": {"start": 1}}
        return [
            self._object("v1", "Service", head_name, spec=join_service),
            self._object("apps/v1", "StatefulSet", head_name, spec=head),
            self._object("apps/v1", "StatefulSet", f"{self.name}-node", spec=nodes),
        ]

    def _head_container(self) -> Json:
        """Liveness asks only for the open port: /health fails while an engine is replaced, which needs no new pod."""
        recipe = self.recipe
        health = {
            "httpGet": {"path": "/health", "port": "http", "scheme": "HTTPS" if recipe.server.ssl_certfile else "HTTP"}
        }
        start_s = _DOWNLOAD_S + sum(map(parse_duration_s, (recipe.parallel.start_timeout, recipe.cluster.join_timeout)))
        return self._container([0], []) | {
            "ports": [{"name": "http", "containerPort": recipe.server.port}],
            "startupProbe": health
            | {"periodSeconds": _STARTUP_PROBE_S, "failureThreshold": math.ceil(start_s / _STARTUP_PROBE_S)},
            "readinessProbe": health | {"periodSeconds": 5, "timeoutSeconds": 3},
            "livenessProbe": {"tcpSocket": {"port": "http"}, "periodSeconds": 10, "failureThreshold": 6},
        }

    def _node_container(self, head: str) -> Json:
        """A node needs no probe: the head watches its processes, and it exits if it is refused."""
        flags = ["--headless", "--node-rank", "$(NODE_RANK)", "--head", head]
        container = self._container(range(1, self.recipe.cluster.nodes), flags)
        index = {"fieldRef": {"fieldPath": "metadata.labels['apps.kubernetes.io/pod-index']"}}
        return container | {"env": [*container["env"], {"name": "NODE_RANK", "valueFrom": index}]}

    def _container(self, nodes: Sequence[int], flags: list[str]) -> Json:
        """Returns the container for the machines of these ranks. They share it, so it has the largest's resources."""
        required = _required_secrets(self.recipe)
        is_optional = {name: name not in required for name in (API_KEY_VARIABLE, "HF_TOKEN", *required)}
        folders = {"recipe": _RECIPE_FOLDER, "data": _DATA_FOLDER, "shm": "/dev/shm"}
        return {
            "name": "tune",
            "image": self.image,
            "command": ["tune", "up", f"{_RECIPE_FOLDER}/recipe.yaml", *flags],
            "env": [
                *({"name": name, "value": f"{_DATA_FOLDER}/{folder}"} for name, folder in _DATA_SUBFOLDERS.items()),
                *(
                    {
                        "name": name,
                        "valueFrom": {"secretKeyRef": {"name": self.name, "key": name, "optional": optional}},
                    }
                    for name, optional in is_optional.items()
                ),
            ],
            "resources": max(map(self._resources, nodes), key=lambda each: int(each["requests"]["cpu"])),
            "volumeMounts": [{"name": name, "mountPath": path} for name, path in folders.items()],
            "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(_PRE_STOP_S)]}}},
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }

    def _resources(self, node: int) -> Json:
        recipe = self.recipe
        workers = [
            footprint
            for own, replica in zip(self.footprints, worker_locations(recipe.slots, recipe.cluster.nodes), strict=True)
            for footprint, place in zip(own, replica, strict=True)
            if place.node == node
        ]
        is_head = node == 0
        other_processes = 1 + recipe.server.api_servers if is_head else 1  # the one is `tune up` itself
        if self.on_gpus:
            cores = 2 * len(workers) + other_processes
            size_bytes = _HOST_BYTES_PER_GPU * len(workers)
        else:
            cores = int(recipe.device.threads) * len(workers) + 1
            cache_bytes = memory_bytes(recipe.cache.memory, 0)
            size_bytes = sum(each.weight_bytes + each.buffer_bytes + cache_bytes + PROCESS_BYTES for each in workers)
        size_bytes += other_processes * PROCESS_BYTES
        if is_head:
            size_bytes += store_bytes(recipe)
        amounts = {"cpu": str(cores), "memory": _mebibytes(_HEADROOM * size_bytes)}
        if self.on_gpus:
            amounts["nvidia.com/gpu"] = str(len(workers))
        # The disk has no limit, since a pod that passed it would be evicted.
        return {
            "requests": amounts | {"ephemeral-storage": _mebibytes(self._disk_bytes)},
            "limits": amounts,
        }

    @property
    def _disk_bytes(self) -> int:
        """Each pod downloads all the weights, in the type that they are stored in. int4 keeps its result there too."""
        if self.recipe.model.load_format == "dummy":
            return _OTHER_DISK_BYTES
        last = self.footprints[0][-1]
        wide_bytes = 4 if last.spec.dtype == "float32" else 2  # of a weight
        loaded_bytes = last.bytes_of(last.spec, Shard())
        weight_bytes = loaded_bytes if last.spec.quantization else last.spec.parameters * wide_bytes
        if self.recipe.model.quantization == "int4" and not last.spec.quantization:
            weight_bytes += loaded_bytes
        if last.draft:
            weight_bytes += last.draft.parameters * wide_bytes
        return math.ceil(_HEADROOM * weight_bytes) + _OTHER_DISK_BYTES

    def _workload_spec(self, role: str, count: int, container: Json) -> Json:
        """Returns what the specs of a Deployment and of a StatefulSet have in common."""
        drain_s = _PRE_STOP_S + math.ceil(parse_duration_s(self.recipe.lifecycle.grace_period)) + _EXIT_S
        pod = {
            "terminationGracePeriodSeconds": drain_s,
            "enableServiceLinks": False,
            "automountServiceAccountToken": False,
            "securityContext": {"runAsNonRoot": True, "runAsUser": 1000, "fsGroup": 1000},
            "containers": [container],
            "volumes": [
                {"name": "recipe", "configMap": {"name": self.name}},
                {"name": "data", "emptyDir": {}},
                {"name": "shm", "emptyDir": {"medium": "Memory"}},  # for NCCL
            ],
        }
        # The annotation changes with the recipe, which makes Kubernetes replace the pods.
        metadata = {"labels": self._labels(role), "annotations": {"tune/recipe": digest(files.dump(self.recipe))}}
        return {
            "replicas": count,
            "selector": {"matchLabels": self._labels(role)},
            "template": {"metadata": metadata, "spec": pod},
        }

    def _labels(self, role: str | None = None) -> dict[str, str]:
        labels = {"app.kubernetes.io/name": "tune", "app.kubernetes.io/instance": self.name}
        if role:
            labels["app.kubernetes.io/component"] = role
        return labels

    def _object(self, version: str, kind: str, name: str, **body: Any) -> Json:
        return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": self._labels()}, **body}


def _mebibytes(size_bytes: float) -> str:
    return f"{math.ceil(size_bytes / 2**20)}Mi"


def _notes(recipe: Recipe, builder: _ManifestBuilder) -> list[str]:
    """Tells the user what the export has chosen for them, and what they still have to provide."""
    notes = []
    if not builder.on_gpus and recipe.device.type == "auto":
        notes.append("The pods run on CPUs; --gpu asks for GPUs.")
    chosen = [
        f"{knob}={builder.recipe.get(knob)}"
        for knob in ("device.threads", "cache.memory")
        if builder.recipe.get(knob) != recipe.get(knob)
    ]
    if chosen:
        notes.append(f"To size the pods, the recipe has got {' and '.join(chosen)}.")
    notes += [f"{knob} is a path on this machine; mount it in the pods." for knob in _knobs_with_local_paths(recipe)]
    required = _required_secrets(recipe)
    if required:
        notes.append(f"The Secret {builder.name} must hold {', '.join(required)}.")
    if _PASSWORD_VARIABLE in required:
        notes.append(f"{_PASSWORD_VARIABLE} is the password as kv_store.url spells it.")
    notes.append(f"Unless the Secret {builder.name} holds {API_KEY_VARIABLE}, all that reaches the Service can use it.")
    return notes


def _knobs_with_local_paths(recipe: Recipe) -> list[str]:
    knobs = (
        "model.name",
        "speculative.model",
        "model.chat_template",
        "server.ssl_certfile",
        "server.ssl_keyfile",
        "kv_store.path",
    )
    values = {knob: recipe.get(knob) or "" for knob in knobs}
    values |= {f"lora.adapters.{name}": source for name, source in recipe.lora.adapters.items()}
    return [knob for knob, value in values.items() if os.path.exists(os.path.expanduser(value))]
