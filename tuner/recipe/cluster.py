"""The `cluster` section: how a recipe spreads over several machines."""

import re
from typing import Literal, Self

from pydantic import field_validator, model_validator

from tune.engine.config.knobs import Duration, Section, Whole, knob

HEAD_PORT = 7460


def host_and_port(address: str) -> tuple[str, int]:
    """Splits HOST:PORT. Raises ValueError for anything else."""
    found = re.fullmatch(r"([A-Za-z0-9][A-Za-z0-9_.-]{0,252}):([0-9]{1,5})", address)
    if not found or not 0 < int(found[2]) < 65536:
        raise ValueError("expected HOST:PORT, with a name or an IPv4 address")
    return found[1], int(found[2])


class Cluster(Section):
    """The machines that run a deployment's workers, and how they find each other."""

    launcher: Literal["local", "ray"] = knob(
        "local",
        "With local, further machines join by `tune up --headless`. With ray, a Ray cluster places the workers.",
    )
    nodes: Whole = knob(1, "With the local launcher, the machines, the head among them.", ge=1, le=1024)
    address: str | None = knob(
        None,
        f"Ray's HOST:PORT, or where the head listens for nodes, which by default is port {HEAD_PORT} of `interface`.",
    )
    interface: str | None = knob(
        None,
        "The network interface between the machines, such as eth0. By default it is the one that leads to `address`.",
        min_length=1,
    )
    join_timeout: Duration = knob("10m", "How long a replica waits for its machines, and a node at first for the head.")

    @property
    def is_one_machine(self) -> bool:
        return self.launcher == "local" and self.nodes == 1

    @field_validator("address")
    @classmethod
    def _has_a_port(cls, address: str | None) -> str | None:
        if address is not None:
            host_and_port(address)
        return address

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.launcher == "ray" and not self.address:
            raise ValueError("the launcher ray needs the address of Ray's head, as HOST:PORT")
        if self.launcher == "ray" and self.nodes > 1:
            raise ValueError("Ray chooses the machines, so nodes goes only with the local launcher")
        if self.nodes > 1 and not (self.address or self.interface):
            raise ValueError("several nodes need address or interface, to say where the head listens")
        return self
