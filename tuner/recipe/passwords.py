"""Finds the secrets in URLs and settings, so that they can be kept out of messages and files."""

import re

# How the name of a secret ends.
_NAME = r"(?:api_?key|(?<![a-z])(?:token|secret|password)|[_-]key)"
_SECRET_NAME = re.compile(rf"{_NAME}$", re.IGNORECASE)
# For messages: a URL's user and password, or the value after a secret's name. It errs on the side of hiding, since a
# password may hold an @ or a slash that nobody has escaped.
_TO_HIDE = re.compile(
    rf"(?P<before>://|url=(?!\S*://))\S*(?=@)|(?P<name>{_NAME}(?:=|['\"]?: ))(?!['\"]?\$\{{)[^&\s,}}]+", re.IGNORECASE
)
# For rewriting: exactly the password of a valid URL, before its @ or in its query.
_IN_A_URL = re.compile(
    r"(?P<before>://[^:/?#\s]*:(?=[^/?#\s]+@)|[?&]password=)(?P<password>(?<=:)[^/?#\s]+(?=@)|[^&\s]+)"
)
# The value after a secret's name in YAML: NAME=value, NAME: value, or the next item of a list.
_IN_A_RECIPE = re.compile(rf"{_NAME}(?:=|:\s+|\s+-\s+)(?P<password>\S+)", re.IGNORECASE)
_ONLY_VARIABLES = re.compile(r"['\"]?(\$\{\w+\})+['\"]?")


def is_secret_name(name: str) -> bool:
    """Says whether a variable or a flag holds a secret, as HF_TOKEN and --api-key do."""
    return bool(_SECRET_NAME.search(name))


def without_passwords(text: str) -> str:
    """Replaces secrets with ***. It also hides a URL's user, which some services take as the token."""
    return _TO_HIDE.sub(lambda found: f"{found['before'] or found['name']}***", text)


def has_secret(recipe_yaml: str) -> bool:
    """Says whether a recipe spells out a secret, and does not leave it to a ${VARIABLE}."""
    return any(_is_spelt_out(found) for pattern in (_IN_A_URL, _IN_A_RECIPE) for found in pattern.finditer(recipe_yaml))


def with_variable(url: str, name: str) -> str:
    """Puts a ${VARIABLE} in the place of a password that is spelt out."""
    return _IN_A_URL.sub(lambda found: f"{found['before']}${{{name}}}" if _is_spelt_out(found) else found[0], url)


def _is_spelt_out(found: re.Match[str]) -> bool:
    return not _ONLY_VARIABLES.fullmatch(found["password"])
