"""Finds the vLLM server that shell commands start, by itself or in a container."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from tune.tuner.recipe.vllm import shell
from tune.tuner.recipe.vllm.docker import Container

_SCRIPT_FLAG = re.compile(r"-[a-z]*c[a-z]*")  # of a shell: -c, -lc


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One start of vLLM's server."""

    arguments: Sequence[str] = ()  # after `vllm serve`
    variables: dict[str, str] = field(default_factory=dict)  # of its environment
    container: Container | None = None

    def with_outer_variables(self, variables: dict[str, str]) -> "Launch":
        return replace(self, variables=variables | self.variables)


def launches_in(commands: Sequence[list[str]]) -> list[Launch]:
    """Returns each start of a server. Those outside a container have the variables that were exported before."""
    exported: dict[str, str] = {}
    launches = []
    for command in commands:
        if command[:1] == ["export"]:
            exported |= shell.assigned_by(command)
        elif container := Container.run_by(command):
            inside = (each.with_outer_variables(container.variables) for each in _started_by(container.command))
            launches += [replace(each, container=container) for each in inside]
        else:
            launches += [each.with_outer_variables(exported) for each in _started_by(command)]
    return launches


def _started_by(command: Sequence[str]) -> list[Launch]:
    """Reads `[NAME=VALUE]... vllm serve ...`, the same with `python -m vllm.entrypoints...`, or `bash -c SCRIPT`."""
    variables: dict[str, str] = {}
    for at, word in enumerate(command):
        program = posixpath.basename(word)
        rest = list(command[at + 1 :])
        if assignment := shell.ASSIGNMENT.fullmatch(word):
            variables[assignment[1]] = assignment[2]
        elif program.startswith("vllm.entrypoints."):
            return [Launch(arguments=rest, variables=variables)]
        elif program == "vllm" and rest[:1] == ["serve"]:
            return [Launch(arguments=rest[1:], variables=variables)]
        elif program in ("bash", "sh") and len(rest) > 1 and _SCRIPT_FLAG.fullmatch(rest[0]):
            return [each.with_outer_variables(variables) for each in launches_in(shell.commands_in(rest[1]))]
    return []
