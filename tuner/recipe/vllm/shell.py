"""Splits shell text into commands and their words, as far as pasted command lines and launch scripts need it."""

import re
import shlex

from tune.engine.errors import ConfigError

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)

_COMMENT_LINE = re.compile(r"(?m)^[ \t]*#.*\n")
# A backslash before the line's end; or a line that begins with a flag, whose backslash was lost in pasting.
_CONTINUATION = re.compile(r"\\[ \t\xa0]*(\r?\n|\Z)|\r?\n(?=[ \t\xa0]*--?[A-Za-z])")
_TOKEN = re.compile(
    r"""(?P<end>[;&|\n]+)
    | \s | \#.* | [0-9]?>+&?[ \t]*[^\s;&|]*  # a space, a comment, a redirection
    | (?P<word>(?: '[^']*' | "(?:\\.|[^"\\])*" | \$\([^)]*\) | \\. | [^\s;&|'"\\] )+)
    | (?P<unclosed>.)""",
    re.VERBOSE,
)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)\}")
_MAX_WORD_CHARACTERS = 1 << 16  # variables that repeat each other could make a word of any length


def commands_in(text: str) -> list[list[str]]:
    """Returns the words of each command. A variable that an earlier command has set is filled in, and no other."""
    variables: dict[str, str] = {}
    commands = []
    for words in _split(text):
        filled = [_with_variables(word, variables) for word in words]
        variables |= assigned_by(filled)
        commands.append(filled)
    return commands


def assigned_by(command: list[str]) -> dict[str, str]:
    """Returns the variables that a command such as `export A=1` or `A=1` sets for the commands after it."""
    assignments = [ASSIGNMENT.fullmatch(word) for word in command if word != "export"]
    return {each[1]: each[2] for each in assignments if each} if all(assignments) else {}


def _split(text: str) -> list[list[str]]:
    commands: list[list[str]] = [[]]
    for token in _TOKEN.finditer(_CONTINUATION.sub(" ", _COMMENT_LINE.sub("", text))):
        if token["unclosed"]:
            raise ConfigError("cannot read the command line: a quotation mark is not closed")
        if token["end"]:
            commands.append([])
        elif token["word"]:
            commands[-1].append(_unquoted(token["word"]))
    return [words for words in commands if words]


def _unquoted(word: str) -> str:
    try:
        return " ".join(shlex.split(word))  # only a $(command) has several parts
    except ValueError as error:
        raise ConfigError(f"cannot read the command line: {error}") from None


def _with_variables(word: str, variables: dict[str, str]) -> str:
    values = [variables.get(found[1] or found[2], "") for found in _VARIABLE.finditer(word)]
    if sum(map(len, values)) > _MAX_WORD_CHARACTERS:
        raise ConfigError(
            f"cannot read the command line: variables add over {_MAX_WORD_CHARACTERS >> 10} KiB to a word"
        )
    return _VARIABLE.sub(lambda found: variables.get(found[1] or found[2], found[0]), word)
