"""This machine's address among those of a cluster."""

import socket

from tune.engine.errors import ConfigError
from tune.kernels import host


def resolved(name: str) -> str:
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot find the host {name}: {error}") from None


def own_address(interface: str | None, towards: str | None) -> str:
    """Returns that of the interface, or else the one from which the host `towards` is reached."""
    if interface:
        if not (addresses := host.interfaces().get(interface)):
            known = ", ".join(name for name, own in host.interfaces().items() if own)
            raise ConfigError(f"cluster.interface is {interface}, but those with an IPv4 address here are {known}")
        return addresses[0]
    assert towards
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((resolved(towards), 1))  # looks up the route, and sends nothing
        except OSError as error:
            raise ConfigError(f"no interface leads to {towards}: {error.strerror}") from None
        return str(probe.getsockname()[0])
