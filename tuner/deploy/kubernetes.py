"""`tune export k8s`: manifests that run a recipe, with one pod for each of its machines."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from tune.engine.config.knobs import memory_bytes, parse_duration_s
from tune.engine.errors import ConfigError
from tune.engine.kv_cache.memory import is_size
from tune.engine.models.footprint import Footprint
from tune.engine.models.loading import hub
from tune.engine.protocol import Json
from tune.engine.runtime.children import API_KEY_VARIABLE, SECRET_VARIABLE
from tune.engine.runtime.nodes import places
from tune.tuner.deploy.plan.layout import PROCESS_BYTES, footprints_of, store_bytes
from tune.tuner.recipe import files, passwords
from tune.tuner.recipe.cluster import HEAD_PORT
from tune.tuner.recipe.fingerprints import digest
from tune.tuner.recipe.schema import Recipe

_RECIPE_FOLDER, _DATA_FOLDER = "/etc/tune", "/data"
_HOMES = {"TUNE_HOME": "tune", "HF_HOME": "huggingface"}
_PASSWORD_VARIABLE = "KV_STORE_PASSWORD"
_THREADS = 4  # of a CPU worker, where the recipe leaves them to the machine
_CACHE_BYTES = 2 << 30  # likewise, of its cache
_HOST_BYTES_OF_A_GPU = 8 << 30
_OTHER_DISK_BYTES = 2 << 30  # for logs, compiled kernels and adapters
_UNROUTING_S = 5  # a pod that is told to stop still gets new connections for a moment
_DOWNLOAD_S = 3600


@dataclass(frozen=True)
class Exported:
    text: str
    notes: list[str]


def export(recipe: Recipe, image: str, on_gpus: bool | None) -> Exported:
    if recipe.external or recipe.cluster.launcher == "ray":
        raise ConfigError("the manifests run tune's own engine, without Ray; use cluster.nodes for several machines")
    if not re.fullmatch(r"[\w][\w./:@-]{0,500}", image):
        raise ConfigError(f"--image {image!r:.80} is no image's name")
    on_gpus = recipe.device.names_gpu or recipe.device.backend == "triton" if on_gpus is None else on_gpus
    recipe = _without_password(recipe)
    own = _for_a_pod(recipe, on_gpus)
    pods = _Pods(own, _footprints(own, on_gpus), image, on_gpus)
    text = yaml.safe_dump_all(pods.manifests(), sort_keys=False, allow_unicode=True)
    return Exported(text, _notes(recipe, pods))


def _without_password(recipe: Recipe) -> Recipe:
    """A ConfigMap is no place for one, so it becomes a variable, which pods take from the Secret."""
    url = recipe.as_written().get("kv_store", {}).get("url") or ""
    if (changed := passwords.with_variable(url, _PASSWORD_VARIABLE)) == url:
        return recipe
    setting = f"kv_store.url={changed}"
    return files.parse(files.dump(recipe), "the recipe", recipe.variables | {_PASSWORD_VARIABLE: "unknown"}, setting)


def _for_a_pod(recipe: Recipe, on_gpus: bool) -> Recipe:
    """A pod has only its own devices, and what it reserves has to be known."""
    changes: Json = {"server.host": "0.0.0.0", "server.port": recipe.server.port or 8000}
    changes |= {"device.type": "cuda" if on_gpus else "cpu", "device.ids": "auto"}
    if not on_gpus:
        changes |= {"device.threads": _THREADS} if recipe.device.threads == "auto" else {}
        changes |= {} if is_size(recipe.cache.memory) else {"cache.memory": f"{_CACHE_BYTES >> 30}GiB"}
    if recipe.cluster.nodes > 1:
        changes |= {"cluster.interface": "eth0", "cluster.address": None}
    try:
        return recipe.changed(changes)
    except ValueError:
        raise ConfigError(f"--{'gpu' if on_gpus else 'cpu'} does not go with the recipe's device settings") from None


def _footprints(recipe: Recipe, on_gpus: bool) -> list[list[Footprint]]:
    """A gated model's size is in the recipe, where that has its config."""
    sized = recipe.changed({"model.load_format": "dummy"}) if recipe.model.config else recipe
    return footprints_of(sized, hub.locate(sized.model, weights=False), on_gpus)


@dataclass(frozen=True)
class _Pods:
    recipe: Recipe
    footprints: list[list[Footprint]]
    image: str
    on_gpus: bool

    @property
    def name(self) -> str:
        """Short enough for the labels that Kubernetes derives from it."""
        name = re.sub(r"[^a-z0-9]+", "-", self.recipe.name.lower()).strip("-")
        return (name if name[:1].isalpha() else f"tune-{name}")[:40].rstrip("-")

    def manifests(self) -> list[Json]:
        recipe, name, port = self.recipe, self.name, self.recipe.server.port
        service = {"selector": self._labels("head"), "ports": [{"name": "http", "port": port, "targetPort": "http"}]}
        found = [
            self._object("v1", "ConfigMap", name, data={"recipe.yaml": files.dump(recipe)}),
            self._object("v1", "Service", name, spec=service),
        ]
        if recipe.cluster.nodes == 1:
            # A second pod beside the old one might wait for GPUs forever.
            strategy = {"strategy": {"type": "Recreate" if self.on_gpus else "RollingUpdate"}}
            return [
                *found,
                self._object("apps/v1", "Deployment", name, spec=self._set("head", 1, self._head()) | strategy),
            ]
        head, ports = f"{name}-head", [{"name": "cluster", "port": HEAD_PORT}]
        joining = {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": self._labels("head"),
            "ports": ports,
        }
        nodes = self._set("node", recipe.cluster.nodes - 1, self._node(f"{head}:{HEAD_PORT}"))
        nodes |= {"serviceName": head, "podManagementPolicy": "Parallel", "ordinals": {"start": 1}}
        return [
            *found,
            self._object("v1", "Service", head, spec=joining),
            self._object(
                "apps/v1", "StatefulSet", head, spec=self._set("head", 1, self._head()) | {"serviceName": head}
            ),
            self._object("apps/v1", "StatefulSet", f"{name}-node", spec=nodes),
        ]

    def _head(self) -> Json:
        """/health fails while an engine is replaced, which is no reason to restart the pod."""
        recipe = self.recipe
        health = {
            "httpGet": {"path": "/health", "port": "http", "scheme": "HTTPS" if recipe.server.ssl_certfile else "HTTP"}
        }
        start_s = _DOWNLOAD_S + sum(map(parse_duration_s, (recipe.parallel.start_timeout, recipe.cluster.join_timeout)))
        return self._container([0], []) | {
            "ports": [{"name": "http", "containerPort": recipe.server.port}],
            "startupProbe": health | {"periodSeconds": 5, "failureThreshold": math.ceil(start_s / 5)},
            "readinessProbe": health | {"periodSeconds": 5, "timeoutSeconds": 3},
            "livenessProbe": {"tcpSocket": {"port": "http"}, "periodSeconds": 10, "failureThreshold": 6},
        }

    def _node(self, head: str) -> Json:
        """It needs no probe: the head watches its processes, and it exits if it is refused."""
        flags = ["--headless", "--node-rank", "$(NODE_RANK)", "--head", head]
        container = self._container(range(1, self.recipe.cluster.nodes), flags)
        index = {"fieldRef": {"fieldPath": "metadata.labels['apps.kubernetes.io/pod-index']"}}
        return container | {"env": [*container["env"], {"name": "NODE_RANK", "valueFrom": index}]}

    def _container(self, nodes: Sequence[int], flags: list[str]) -> Json:
        required = [SECRET_VARIABLE] * (self.recipe.cluster.nodes > 1) + sorted(self.recipe.variables)
        secrets = {name: name not in required for name in (API_KEY_VARIABLE, "HF_TOKEN", *required)}
        folders = {"recipe": _RECIPE_FOLDER, "data": _DATA_FOLDER, "shm": "/dev/shm"}
        return {
            "name": "tune",
            "image": self.image,
            "command": ["tune", "up", f"{_RECIPE_FOLDER}/recipe.yaml", *flags],
            "env": [
                *({"name": name, "value": f"{_DATA_FOLDER}/{folder}"} for name, folder in _HOMES.items()),
                *(
                    {
                        "name": name,
                        "valueFrom": {"secretKeyRef": {"name": self.name, "key": name, "optional": optional}},
                    }
                    for name, optional in secrets.items()
                ),
            ],
            "resources": max(map(self._resources, nodes), key=lambda each: int(each["requests"]["cpu"])),
            "volumeMounts": [{"name": name, "mountPath": path} for name, path in folders.items()],
            "lifecycle": {"preStop": {"exec": {"command": ["sleep", str(_UNROUTING_S)]}}},
            "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        }

    def _resources(self, node: int) -> Json:
        recipe = self.recipe
        workers = [
            footprint
            for own, replica in zip(self.footprints, places(recipe.slots, recipe.cluster.nodes), strict=True)
            for footprint, place in zip(own, replica, strict=True)
            if place.node == node
        ]
        others = 1 + recipe.server.api_servers * (not node)
        if self.on_gpus:
            cores, size_bytes = 2 * len(workers) + others, _HOST_BYTES_OF_A_GPU * len(workers)
        else:
            cores, cache_bytes = int(recipe.device.threads) * len(workers) + 1, memory_bytes(recipe.cache.memory, 0)
            size_bytes = sum(each.weight_bytes + each.buffer_bytes + cache_bytes + PROCESS_BYTES for each in workers)
        size_bytes += store_bytes(recipe) * (not node)
        memory = f"{math.ceil(1.1 * (size_bytes + others * PROCESS_BYTES) / 2**20)}Mi"
        amounts = {"cpu": str(cores), "memory": memory} | (
            {"nvidia.com/gpu": str(len(workers))} if self.on_gpus else {}
        )
        # The disk has no limit, since a pod that passed it would be evicted.
        return {
            "requests": amounts | {"ephemeral-storage": f"{math.ceil(self._disk_bytes / 2**20)}Mi"},
            "limits": amounts,
        }

    @property
    def _disk_bytes(self) -> int:
        """Each pod downloads all the weights, in the type that they are stored in."""
        last = self.footprints[0][-1]
        parameters = last.spec.parameters + (last.draft.parameters if last.draft else 0)
        is_downloaded = self.recipe.model.load_format != "dummy"
        weight_bytes = parameters * (4 if last.spec.dtype == "float32" else 2) if is_downloaded else 0
        return math.ceil(1.1 * weight_bytes) + _OTHER_DISK_BYTES

    def _set(self, role: str, count: int, container: Json) -> Json:
        drain_s = _UNROUTING_S + math.ceil(parse_duration_s(self.recipe.lifecycle.grace_period)) + 10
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
        # So that a new recipe replaces the pods.
        about = {"labels": self._labels(role), "annotations": {"tune/recipe": digest(files.dump(self.recipe))}}
        return {
            "replicas": count,
            "selector": {"matchLabels": self._labels(role)},
            "template": {"metadata": about, "spec": pod},
        }

    def _labels(self, role: str | None = None) -> dict[str, str]:
        labels = {"app.kubernetes.io/name": "tune", "app.kubernetes.io/instance": self.name}
        return labels | ({"app.kubernetes.io/component": role} if role else {})

    def _object(self, version: str, kind: str, name: str, **body: Any) -> Json:
        return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": self._labels()}, **body}


def _notes(recipe: Recipe, pods: _Pods) -> list[str]:
    knobs = (
        "model.name",
        "speculative.model",
        "model.chat_template",
        "server.ssl_certfile",
        "server.ssl_keyfile",
        "kv_store.path",
    )
    local = [knob for knob in knobs if os.path.exists(os.path.expanduser(recipe.get(knob) or ""))]
    local += [
        f"lora.adapters.{name}"
        for name, path in recipe.lora.adapters.items()
        if os.path.exists(os.path.expanduser(path))
    ]
    required = [SECRET_VARIABLE] * (recipe.cluster.nodes > 1) + sorted(recipe.variables)
    chosen = [
        f"{knob}={pods.recipe.get(knob)}"
        for knob in ("device.threads", "cache.memory")
        if pods.recipe.get(knob) != recipe.get(knob)
    ]
    return [
        *["The pods run on CPUs; --gpu asks for GPUs."] * (not pods.on_gpus and recipe.device.type == "auto"),
        *[f"To size the pods, the recipe has got {' and '.join(chosen)}."] * bool(chosen),
        *(f"{knob} is a path on this machine; mount it in the pods." for knob in local),
        *[f"The Secret {pods.name} must hold {', '.join(required)}."] * bool(required),
        *(
            [f"{_PASSWORD_VARIABLE} is the password as kv_store.url spells it."]
            if _PASSWORD_VARIABLE in required
            else []
        ),
        f"Unless the Secret {pods.name} holds {API_KEY_VARIABLE}, all that reaches the Service can use it.",
    ]
