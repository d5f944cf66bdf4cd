"""This machine's address among those of a cluster."""

import socket

from tune.engine.errors import ConfigError
from tune.kernels import host


def resolve(name: str) -> str:
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot find the host {name}: {error}") from None


def own_address(interface: str | None, towards: str | None) -> str:
    """Returns the IPv4 address of `interface`, or without one the address from which this machine reaches `towards`."""
    if interface:
        addresses = host.interfaces().get(interface)
        if not addresses:
            known = ", ".join(name for name, own in host.interfaces().items() if own)
            raise ConfigError(f"cluster.interface is {interface}, but those with an IPv4 address here are {known}")
        return addresses[0]
    assert towards
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((resolve(towards), 1))  # looks up the route, and sends nothing
        except OSError as error:
            raise ConfigError(f"no interface leads to {towards}: {error.strerror}") from None
        return str(probe.getsockname()[0])
