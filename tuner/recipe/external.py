"""The `external` section: how to start another server, and which of its parameters may vary."""

import itertools
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Annotated, Self

from pydantic import Field, field_validator, model_validator

from tune.engine.config.knobs import Duration, Section, knob, nearest
from tune.tuner.recipe.passwords import is_secret_name, without_passwords

PARAM_PREFIX = "external.params."
_BUILT_IN_PLACEHOLDERS = ("model", "host", "port")
# Other braces stay as they are, so that an argument can hold JSON.
_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w-]*)\}")

Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]  # no argument can hold a NUL


class External(Section):
    """Another OpenAI-compatible server, which tune starts and tunes in place of its own engine."""

    command: list[Text] = knob(
        ...,
        "Its arguments, in which {port}, {host}, {model} and each {PARAM} are filled in. No shell reads them.",
        min_length=1,
    )
    params: dict[str, Text | Annotated[list[Text], Field(min_length=1)]] = knob(
        {}, "A value for each PARAM, or a list of values to search, of which the first is your own."
    )
    env: dict[Annotated[str, Field(pattern=r"^[^=\x00]+$")], Text] = knob(
        {}, "Further environment variables, filled in like the command."
    )
    ready_path: str = knob("/health", "Answers with 200 once the server is ready.", pattern=r"^/[!-~]*$")
    start_timeout: Duration = knob("5m", "How long the server may take to get ready.")
    version_command: list[Text] = knob(
        [], "Prints the server's version, for the certificate. Without it, the program's file is hashed."
    )

    @field_validator("command", "version_command", mode="before")
    @classmethod
    def _is_no_shell_line(cls, command: object) -> object:
        if isinstance(command, str):
            raise ValueError('expected a list of arguments such as [server, --port, "{port}"], since no shell runs it')
        if isinstance(command, list) and any(isinstance(word, dict) for word in command):
            raise ValueError('put a placeholder in quotes, as in "{port}"')
        return command

    @model_validator(mode="after")
    def _placeholders_match(self) -> Self:
        used = {name for text in (*self.command, *self.env.values()) for name in _PLACEHOLDER.findall(text)}
        known = {*_BUILT_IN_PLACEHOLDERS, *self.params}
        if unknown := sorted(used - known):
            guess = nearest(unknown[0], known)
            hint = f"; did you mean {{{guess}}}?" if guess else ""
            raise ValueError(f"{{{unknown[0]}}} is not in params{hint}")
        if taken := sorted(self.params.keys() & set(_BUILT_IN_PLACEHOLDERS)):
            raise ValueError(f"tune fills in {{{taken[0]}}} itself, so it cannot be in params")
        if unused := sorted({"port", *self.params} - used):
            raise ValueError(f"neither command nor env has {{{unused[0]}}}")
        return self

    @property
    def values(self) -> dict[str, list[str]]:
        """The values of each parameter, as a list. The first is the one that is run."""
        return {name: value if isinstance(value, list) else [value] for name, value in self.params.items()}

    def filled(self, model: str, host: str, port: int) -> tuple[list[str], dict[str, str]]:
        """Returns the command and its environment. A parameter that is empty and stands alone is left out."""
        values = {name: listed[0] for name, listed in self.values.items()}
        values |= {"model": model, "host": host, "port": str(port)}

        def fill(text: str) -> str:
            return _PLACEHOLDER.sub(lambda match: values[match[1]], text)

        command = [fill(word) for word in self.command if fill(word) or not word]
        return command, {name: fill(text) for name, text in self.env.items()}


def shell_line(command: Sequence[str], env: Mapping[str, str]) -> str:
    """Returns a command as it would be typed, with its secrets hidden.

    A secret in the environment is left for the shell to fill in.
    """
    words = ["env"] if env else []
    for name, value in env.items():
        is_hidden = is_secret_name(name) and "${" not in value
        words.append(f'{name}="${name}"' if is_hidden else _quoted(f"{name}={value}"))
    for previous, word in itertools.pairwise(["", *command]):
        is_hidden = previous.startswith("-") and is_secret_name(previous) and "${" not in word
        words.append(_quoted("***" if is_hidden else word))
    return " ".join(words)


def _quoted(word: str) -> str:
    return shlex.quote(word if "${" in word else without_passwords(word))
