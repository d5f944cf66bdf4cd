"""Which module has which scheme. Every config is read into a list of rules, and the first that fits counts."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import regex

from tune.engine.errors import ConfigError
from tune.engine.models.quantization.methods.scheme import Scheme
from tune.engine.models.spec.hf_config import HfConfig

Role = Literal["projection", "head", "embedding"]
LINEAR_ROLES: tuple[Role, ...] = ("projection", "head")
ALL_ROLES: tuple[Role, ...] = (*LINEAR_ROLES, "embedding")

_MATCH_TIMEOUT_S = 1.0  # a config's pattern could backtrack for years
_MOST_REPEATS = 10_000


class Module(NamedTuple):
    """A module that holds a matrix, with all the names that a config may know it by."""

    names: tuple[str, ...]
    role: Role


@dataclass(frozen=True, kw_only=True)
class NameSet:
    """Some names of modules."""

    whole: frozenset[str] = frozenset()
    parts: frozenset[str] = frozenset()  # each stands for the names that have it between dots, or at an end
    patterns: tuple[regex.Pattern[str], ...] = ()  # matched from a name's start

    @classmethod
    def matching(cls, patterns: Iterable[str], whole: Iterable[str] = ()) -> Self:
        return cls(whole=frozenset(whole), patterns=tuple(map(_compiled, patterns)))

    @classmethod
    def listed(cls, entries: Iterable[str]) -> Self:
        """Reads a list such as `modules_to_not_convert`: of names or their parts, with * for anything."""
        entries = set(entries)
        globs = [".*".join(map(regex.escape, entry.split("*"))) for entry in sorted(entries) if "*" in entry]
        patterns = (_compiled(rf"(.*\.)?({'|'.join(globs)})(\.|$)"),) if globs else ()
        return cls(parts=frozenset(entries), patterns=patterns)

    def __contains__(self, name: str) -> bool:
        if name in self.whole or (self.parts and not self.parts.isdisjoint(_parts_of(name))):
            return True
        return any(_matches(pattern, name) for pattern in self.patterns)


@dataclass(frozen=True)
class Rule:
    """Gives a scheme to the modules that have one of its names and roles. With None, they stay wide."""

    scheme: Scheme | None
    names: NameSet | None = None  # if None, all
    roles: tuple[Role, ...] = ("projection",)

    def covers(self, module: Module) -> bool:
        return module.role in self.roles and (self.names is None or any(name in self.names for name in module.names))


@dataclass(frozen=True)
class Method:
    """A checkpoint's quantization config, as it was read."""

    name: str  # of the tool or the algorithm; empty, if the scheme's name says it all
    rules: tuple[Rule, ...]

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(rule.scheme for rule in self.rules if rule.scheme))

    def scheme_of(self, module: Module) -> Scheme | None:
        return next((rule.scheme for rule in self.rules if rule.covers(module)), None)


def names_in(config: HfConfig, *keys: str) -> list[str]:
    """Returns the names of modules that a config lists under any of some keys."""
    for key in keys:
        if not all(isinstance(name, str) for name in config.items(key)):
            config.refuse(f"its {key} must be a list of names")
    return [name for key in keys for name in config.items(key)]


def staying_wide(config: HfConfig, *keys: str) -> Rule:
    """Returns the rule for a config's lists of the modules that are not quantized."""
    return Rule(None, NameSet.listed(names_in(config, *keys)), ALL_ROLES)


def _parts_of(name: str) -> list[str]:
    words = name.split(".")
    return [".".join(words[start:stop]) for stop in range(len(words) + 1) for start in range(stop)]


def _compiled(pattern: str) -> regex.Pattern[str]:
    # Counted repeats are unrolled when they are compiled, which no time limit covers.
    if math.prod(int(count[:9]) or 1 for count in regex.findall(r"\{0*(\d+)", pattern)) > _MOST_REPEATS:
        raise ConfigError(f"the pattern {pattern!r:.80} repeats too much to be one for the names of modules")
    try:
        return regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise ConfigError(f"the pattern {pattern!r:.80} is not a regular expression: {error!s:.80}") from None


def _matches(pattern: regex.Pattern[str], name: str) -> bool:
    try:
        return pattern.match(name, timeout=_MATCH_TIMEOUT_S) is not None
    except (TimeoutError, MemoryError):
        raise ConfigError(f"the quantization config's pattern {pattern.pattern!r:.80} takes too long") from None
