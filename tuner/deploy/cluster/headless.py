"""Machines that a person starts: the head's launcher, and `tune up --headless`."""

import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from tune.engine.config.knobs import parse_duration_s
from tune.engine.config.schema import SIZES, EngineConfig
from tune.engine.errors import ConfigError, EngineError
from tune.engine.runtime.children import SECRET_VARIABLE
from tune.engine.runtime.nodes import LocalNode, Node, Placement, places
from tune.engine.runtime.wire import Wire, key_of
from tune.kernels import host
from tune.tuner.deploy.cluster import network
from tune.tuner.deploy.cluster.agent import Agent
from tune.tuner.deploy.cluster.hub import Hub
from tune.tuner.deploy.cluster.messages import Join
from tune.tuner.recipe.cluster import HEAD_PORT, host_and_port
from tune.tuner.recipe.schema import Recipe, declared_knobs
from tune.tuner.report.terminal import say

_SHORTEST_SECRET = 16


def cluster_key(environment: Mapping[str, str]) -> bytes:
    if len(secret := environment.get(SECRET_VARIABLE, "")) < _SHORTEST_SECRET:
        raise ConfigError(
            f"set {SECRET_VARIABLE} on all machines to one secret of at least {_SHORTEST_SECRET} characters, "
            "such as the output of `openssl rand -hex 16`"
        )
    return key_of(secret)


def shared_settings(recipe: Recipe) -> dict[str, str]:
    """Those that a node must have as the head has them. The others the head changes by itself, or has alone."""
    names = [name for name, field in declared_knobs(EngineConfig).items() if not field.json_schema_extra["live"]]
    values = {name: recipe.get(name) for name in [*names, "cluster.nodes"] if name not in (*SIZES, "kv_store.url")}
    return {name: json.dumps(value, sort_keys=True) for name, value in (values | {"name": recipe.name}).items()}


class HeadLauncher:
    def __init__(self, recipe: Recipe, key: bytes, socket_folder: str, note: Callable[[str], None]) -> None:
        cluster = recipe.cluster
        name, port = host_and_port(cluster.address) if cluster.address else (None, HEAD_PORT)
        own_host = network.resolved(name) if name else network.own_address(cluster.interface, None)
        if not (interface := host.interface_of(own_host)) or cluster.interface not in (None, interface):
            where = f"an address of {cluster.interface} here" if cluster.interface else "this machine's"
            raise ConfigError(
                f"cluster.address, {own_host}, is not {where}. On other nodes, add --headless --node-rank N."
            )
        self.wire, self._recipe = Wire(socket_folder, own_host, key), recipe
        self._hub = Hub(self.wire, port, self._objection, note)
        self.follow(recipe)

    def follow(self, recipe: Recipe) -> None:
        self._recipe, self._hub.timeout_s = recipe, parse_duration_s(recipe.lifecycle.freeze_timeout)

    @contextmanager
    def place(
        self, config: EngineConfig, slot: int, progress: Callable[[str], None], cancelled: threading.Event
    ) -> Iterator[Placement]:
        own = places(config.slots, self._recipe.cluster.nodes)[slot]
        yield [(self._node(place.node, progress, cancelled), place.seat) for place in own]

    def close(self) -> None:
        self._hub.close()

    def _node(self, rank: int, progress: Callable[[str], None], cancelled: threading.Event) -> Node:
        if not rank:
            return LocalNode(self.wire)
        timeout, name = self._recipe.cluster.join_timeout, f"node {rank}"
        deadline, head = time.monotonic() + parse_duration_s(timeout), self._hub.address.removeprefix("tcp://")
        if not self._hub.find(name):
            progress(f"Waiting for {name}. There, run: tune up RECIPE --headless --node-rank {rank} --head {head}")
        while not (node := self._hub.find(name, 0.1)):
            if cancelled.is_set() or time.monotonic() > deadline:
                raise EngineError(f"{name} did not join within cluster.join_timeout, {timeout}")
        return node

    def _objection(self, join: Join) -> str | None:
        if join.node not in (f"node {rank}" for rank in range(1, self._recipe.cluster.nodes)):
            return f"the head's cluster.nodes is {self._recipe.cluster.nodes}"
        differences = [
            f"{name} is {join.settings.get(name, 'missing'):.100} there and {value:.100} on the head"
            for name, value in shared_settings(self._recipe).items()
            if join.settings.get(name) != value and join.deployment != self._hub.deployment
        ]
        return "; ".join(differences) or None


def serve_as_node(recipe: Recipe, rank: int | None, head: str | None) -> None:
    """Returns when the head stops the deployment, or after SIGTERM or Ctrl-C."""
    cluster = recipe.cluster
    if cluster.nodes == 1:
        raise ConfigError("--headless needs a recipe with cluster.nodes of 2 or more")
    if rank is None or not 0 < rank < cluster.nodes:
        raise ConfigError(f"--headless needs a --node-rank from 1 to {cluster.nodes - 1}; the head is 0")
    try:
        name, port = host_and_port(head or cluster.address or "")
    except ValueError as error:
        raise ConfigError(f"--head: {error}") from None
    key, own_host = cluster_key(os.environ), network.own_address(cluster.interface, name)
    agent, signals = Agent(f"node {rank}", shared_settings(recipe), own_host, key, say), list[int]()

    def on_signal(number: int, _: object) -> None:
        at_once = number == signal.SIGQUIT or (number == signal.SIGINT and bool(signals))
        signals.append(number)
        agent.leave(0 if at_once else parse_duration_s(recipe.lifecycle.grace_period))

    hangup = [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)  # as under nohup
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, *hangup):
        signal.signal(number, on_signal)
    say(f"Joining {name}:{port}")
    agent.run(f"{name}:{port}", parse_duration_s(cluster.join_timeout), rejoins=True)
