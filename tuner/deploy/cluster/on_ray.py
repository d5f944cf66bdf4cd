"""Has Ray place each replica: a placement group with a bundle for each stage, and in each bundle a node of tune's."""

import contextlib
import functools
import importlib.util
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tune.engine.config.knobs import parse_duration_s
from tune.engine.config.schema import EngineConfig
from tune.engine.errors import ConfigError, EngineError
from tune.engine.protocol import LocalRank
from tune.engine.runtime.nodes import Placement
from tune.engine.runtime.wire import Wire
from tune.tuner.deploy.cluster import network
from tune.tuner.deploy.cluster.agent import Agent
from tune.tuner.deploy.cluster.hub import Hub
from tune.tuner.recipe.cluster import host_and_port
from tune.tuner.recipe.schema import Recipe

_POLL_S, _CONNECT_S, _LEAVE_S = 0.2, 5.0, 2.0


class Stage:
    """Ray's actor. Its processes inherit the GPUs that Ray has made visible to it, and end with it."""

    def run(self, name: str, head: str, key: bytes, interface: str | None, cwd: str, timeout_s: float) -> None:
        with contextlib.suppress(OSError):  # for a model in a relative folder
            os.chdir(cwd)
        own_host = network.own_address(interface, host_and_port(head)[0])
        Agent(name, {}, own_host, key, lambda _: None).run(head, timeout_s, rejoins=False)


class RayLauncher:
    def __init__(self, recipe: Recipe, socket_folder: str, note: Callable[[str], None]) -> None:
        if not importlib.util.find_spec("ray"):
            raise ConfigError("cluster.launcher=ray needs Ray. In tune's folder, run: pip install '.[ray]'")
        self._cluster, self._connecting, self._expected = recipe.cluster, threading.Lock(), set[str]()
        self._ray: Any = None
        own_host = network.own_address(self._cluster.interface, host_and_port(self._cluster.address or "")[0])
        self.wire = Wire(socket_folder, own_host, secrets.token_bytes(32))
        self._hub = Hub(self.wire, 0, lambda join: None if join.node in self._expected else "it is not expected", note)
        self.follow(recipe)

    def follow(self, recipe: Recipe) -> None:
        self._hub.timeout_s = parse_duration_s(recipe.lifecycle.freeze_timeout)

    @contextmanager
    def place(
        self, config: EngineConfig, slot: int, progress: Callable[[str], None], cancelled: threading.Event
    ) -> Iterator[Placement]:
        config = config.of_slot(slot)
        ray, parallel, timeout = self._connect(), config.parallel, self._cluster.join_timeout
        bundle, deadline = _bundle(config, ray.cluster_resources()), time.monotonic() + parse_duration_s(timeout)
        wanted = f"{parallel.pipeline} × " * (parallel.pipeline > 1) + " and ".join(
            f"{n} {of}" for of, n in bundle.items()
        )
        names = [f"stage {stage} of replica {slot} ({secrets.token_hex(2)})" for stage in range(parallel.pipeline)]
        actors, runs = list[Any](), list[Any]()

        def wait_until(condition: Callable[[], Any], what: str) -> Any:
            while not (found := condition()):
                ray.get(ray.wait(runs, timeout=0)[0])  # raises if one has failed
                if cancelled.is_set() or time.monotonic() > deadline:
                    raise EngineError(f"Ray did not {what} within cluster.join_timeout, {timeout}; see `ray status`")
            return found

        group = ray.util.placement_group([bundle] * parallel.pipeline, strategy="PACK")
        self._expected.update(names)
        try:
            progress(f"Waiting for Ray to find {wanted} for each replica")
            wait_until(lambda: group.wait(_POLL_S), f"find {wanted}")
            for index, name in enumerate(names):
                actors.append(self._actor(group, index, bundle))
                head, timeout_s = self._hub.address.removeprefix("tcp://"), parse_duration_s(timeout)
                runs.append(
                    actors[-1].run.remote(name, head, self.wire.key, self._cluster.interface, os.getcwd(), timeout_s)
                )
            nodes = [wait_until(functools.partial(self._hub.find, name, _POLL_S), f"start {name}") for name in names]
            yield [(node, LocalRank(rank, None)) for node in nodes for rank in range(parallel.tensor)]
        except ray.exceptions.RayError as error:
            raise EngineError(f"on Ray: {getattr(error, 'cause', None) or error}") from None
        finally:
            self._expected.difference_update(names)
            for name in names:
                self._hub.dismiss(name)
            if runs:  # they clear away their folders
                ray.wait(runs, num_returns=len(runs), timeout=_LEAVE_S)
            ray.util.remove_placement_group(group)

    def close(self) -> None:
        self._hub.close()
        if self._ray:
            self._ray.shutdown()

    def _actor(self, group: Any, index: int, bundle: dict[str, int]) -> Any:
        strategy = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, index)
        options = {"num_cpus": bundle["CPU"], "num_gpus": bundle.get("GPU", 0), "scheduling_strategy": strategy}
        return self._ray.remote(Stage).options(**options).remote()

    def _connect(self) -> Any:
        """Not on the main thread, where Ray would take over the signals."""
        address = self._cluster.address or ""
        with self._connecting:
            if not self._ray:
                os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}
                ray = importlib.import_module("ray")
                try:
                    socket.create_connection(host_and_port(address), _CONNECT_S).close()  # Ray would try for minutes
                    ray.init(address, log_to_driver=False, logging_level=logging.ERROR, _node_ip_address=self.wire.host)
                except (OSError, RuntimeError, ValueError) as error:
                    raise EngineError(
                        f"cannot join Ray at {address}: {error}. This machine must be one of its nodes."
                    ) from None
                self._ray = ray
        return self._ray


def _bundle(config: EngineConfig, resources: dict[str, float]) -> dict[str, int]:
    """What one stage needs."""
    device, ranks = config.device, config.parallel.tensor
    may_use_gpu = device.type == device.isa == device.backend == "auto"
    if device.names_gpu or device.backend == "triton" or (may_use_gpu and resources.get("GPU")):
        return {"GPU": ranks, "CPU": ranks}
    if device.threads == "auto":
        raise ConfigError("Ray reserves a worker's cores before it knows the machine, so set device.threads")
    return {"CPU": ranks * device.threads}
