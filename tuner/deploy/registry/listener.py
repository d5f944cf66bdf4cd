"""A deployment's listening socket."""

import errno
import ipaddress
import os
import socket
import ssl

from tune.engine.config.schema import ServerConfig
from tune.engine.errors import ConfigError, EngineError
from tune.tuner.deploy.registry import records as registry


def listen(server: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in server.host else socket.AF_INET
    try:
        listener = socket.create_server((server.host, server.port), family=family, backlog=2048)
    except (OSError, TypeError, ValueError) as error:
        if getattr(error, "errno", None) != errno.EADDRINUSE:
            raise ConfigError(
                f"cannot listen on server.host={server.host}, server.port={server.port}: {error}"
            ) from error
        names = [each.name for each in registry.running(or_starting=True) if each.url.endswith(f":{server.port}")]
        way = f" by the deployment {names[0]}. Stop it with `tune down {names[0]}`" if names else ". Free it"
        raise EngineError(f"port {server.port} on {server.host} is taken{way}, or add server.port=PORT.") from error
    listener.setblocking(False)  # or else a copy would make it block for the server that accepts on it
    return listener


def check_tls(server: ServerConfig) -> None:
    if not server.ssl_certfile:
        return
    files = [os.path.expanduser(name) for name in (server.ssl_certfile, server.ssl_keyfile or server.ssl_certfile)]
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(files[0], files[1], password="")
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"cannot use server.ssl_certfile {files[0]} with the key in {files[1]}: {error}. "
            "Both must be readable PEM files, and the key must fit the certificate and have no password."
        ) from error


def port_of(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])


def is_exposed(listener: socket.socket) -> bool:
    return not ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket, server: ServerConfig) -> str:
    """With TLS it has the host as the recipe names it, since that is what a certificate is checked against."""
    host = server.host if server.ssl_certfile else listener.getsockname()[0]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http{'s' * bool(server.ssl_certfile)}://{f'[{host}]' if ':' in host else host}:{port_of(listener)}"
