"""Reads a `docker run` line: what it starts, and how the container's ports and files appear on the host."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

_PROGRAMS = ("docker", "podman", "nerdctl")
# The flags that take no value. All others take one.
_SWITCHES = (
    *("detach", "interactive", "tty", "publish-all", "quiet", "rm", "privileged", "init", "read-only", "replace"),
    *("no-healthcheck", "oom-kill-disable", "sig-proxy", "disable-content-trust", "use-api-socket"),
)
_SHORT = {
    "d": "detach",
    "i": "interactive",
    "t": "tty",
    "P": "publish-all",
    "q": "quiet",
    "e": "env",
    "p": "publish",
    "v": "volume",
    "w": "workdir",
    "m": "memory",
}
_LIMIT = "tune fits itself to the limits that it is started under"
# The flags that bear on the server and have no setting. The others only concern the container.
_REASONS = {
    "env-file": "its variables were not read",
    **dict.fromkeys(("cpus", "cpuset-cpus", "cpuset-mems", "memory"), _LIMIT),
}
_PUBLISHED = re.compile(r"(?:\[?(?P<address>[0-9a-fA-F.:]*?)\]?:)?(?P<outer>[0-9]+):(?P<inner>[0-9]+)(?:/tcp)?")
_HUB_CACHE = "/.cache/huggingface"


@dataclass(frozen=True, kw_only=True)
class Address:
    """Where the host's clients reach a port of the container."""

    host: str | None  # None is all of the host's addresses
    port: str


@dataclass
class Container:
    """The parts of a `docker run` line."""

    flags: dict[str, list[str]] = field(default_factory=dict)  # docker's own, by long name, with each one's values
    image: str = ""
    arguments: Sequence[str] = ()  # after the image

    @classmethod
    def run_by(cls, command: Sequence[str]) -> Self | None:
        """Returns None for a command that runs no container."""
        at = next((index for index, word in enumerate(command) if posixpath.basename(word) in _PROGRAMS), None)
        if at is None or "run" not in command[at + 1 : at + 3]:  # it may be `docker container run`
            return None
        container = cls()
        words = iter(command[command.index("run", at) + 1 :])
        for word in filter(str.strip, words):
            if not word.startswith("-"):
                container.image = word
                break
            for name, value in _flags_in(word, words):
                container.flags.setdefault(name, []).append(value)
        container.arguments = list(words)
        return container

    @property
    def command(self) -> list[str]:
        """What runs inside. vLLM's images have `vllm serve` as their entry point."""
        if "entrypoint" in self.flags:
            return [self.flags["entrypoint"][-1], *self.arguments]
        first = posixpath.basename(self.arguments[0]) if self.arguments else ""
        names_a_program = re.fullmatch(r"vllm|(ba)?sh|python[0-9.]*|sleep|tail", first)
        is_vllm = "vllm" in self.image.lower() or self.image.startswith("$")
        return ["vllm", "serve", *self.arguments] if is_vllm and not names_a_program else list(self.arguments)

    @property
    def variables(self) -> dict[str, str]:
        """The variables that are given a value. `-e NAME` only passes on the host's, which tune would see too."""
        pairs = (each.partition("=") for each in self.flags.get("env", ()))
        return {name: value for name, has_value, value in pairs if has_value}

    @property
    def gpu_ids(self) -> list[str]:
        """The GPUs that `--gpus device=2,3` picks."""
        found = re.fullmatch(r"\"?device=([0-9,]+)\"?", self.flags.get("gpus", [""])[-1])
        return found[1].split(",") if found else []

    @property
    def shares_the_hosts_network(self) -> bool:
        return "host" in (*self.flags.get("network", ()), *self.flags.get("net", ()))

    @property
    def left_behind(self) -> list[str]:
        return [f"docker's --{name}: {reason}" for name, reason in _REASONS.items() if name in self.flags]

    @property
    def notes(self) -> list[str]:
        caches = [outer for inner, outer in self._mounts.items() if inner.endswith(_HUB_CACHE)]
        elsewhere = [each for each in caches if "/" in each and not each.endswith(_HUB_CACHE)]
        return [f"To use the models that the container has downloaded, set HF_HOME={each}." for each in elsewhere]

    def address_of(self, port: str) -> Address | None:
        """Returns None for a port that is not published."""
        for published in map(_PUBLISHED.fullmatch, self.flags.get("publish", ())):
            if published and published["inner"] == port:
                return Address(host=published["address"] or None, port=published["outer"])
        return None

    def on_the_host(self, path: str) -> str:
        """Returns the host's path of a mounted file. Any other text, such as a hub id, is returned as it is."""
        inside = path
        if path.startswith(".") and "workdir" in self.flags:
            inside = posixpath.normpath(posixpath.join(self.flags["workdir"][-1], path))
        for inner, outer in sorted(self._mounts.items(), reverse=True):  # a mount within another comes first
            is_a_named_volume = not outer.startswith(("/", ".", "~", "$"))
            if f"{inside}/".startswith(f"{inner}/") and not is_a_named_volume:
                return outer + inside.removeprefix(inner)
        return path

    @property
    def _mounts(self) -> dict[str, str]:
        """The host's path for each of the container's."""
        pairs = [volume.split(":")[:2] for volume in self.flags.get("volume", ()) if ":" in volume]
        for mount in self.flags.get("mount", ()):
            keys = dict(re.findall(r"(\w+)=([^,]*)", mount))
            outer = keys.get("source") or keys.get("src")
            inner = keys.get("target") or keys.get("destination") or keys.get("dst")
            if outer and inner:
                pairs.append([outer, inner])
        return {inner.rstrip("/"): _without_shell_folders(outer).rstrip("/") for outer, inner in pairs}


def _flags_in(word: str, following: Iterator[str]) -> Iterator[tuple[str, str]]:
    """Yields the flags of `--name=value`, `-itd` or `-p80:80`. A value that is not in the word is the next word."""
    if word.startswith("--"):
        name, has_value, value = word.removeprefix("--").partition("=")
        yield name, value if has_value or name in _SWITCHES else next(following, "")
        return
    for end, letter in enumerate(word[1:], 2):
        name = _SHORT.get(letter, letter)
        if name not in _SWITCHES:
            yield name, word[end:].removeprefix("=") or next(following, "")
            return
        yield name, ""


def _without_shell_folders(path: str) -> str:
    path = re.sub(r"^(\$PWD\b|\$\{PWD\}|\$\(pwd\)|`pwd`)", ".", path)
    return re.sub(r"^(\$HOME\b|\$\{HOME\})", "~", path)
