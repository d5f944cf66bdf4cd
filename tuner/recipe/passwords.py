"""Finds the passwords in URLs, so that they can be kept out of messages and files."""

import re

# A password may hold an @ or a slash that nobody has escaped, so it reaches to the last @.
_USER_AND_PASSWORD = re.compile(r"(?<=://)\S*(?=@)|(?<=password=)[^&\s]*")
_PASSWORD = re.compile(r"(?P<before>://[^:/\s]*:|password=)(?P<password>(?<=:)\S+(?=@)|(?<==)[^&\s]+)")
_VARIABLE = re.compile(r"\$\{\w+\}['\"]?")


def without_passwords(text: str) -> str:
    """Also hides the user's name, which some services take as the token."""
    return _USER_AND_PASSWORD.sub("***", text)


def spelt_out_in(text: str) -> list[str]:
    """Returns the passwords that no ${VARIABLE} stands in for."""
    return [found["password"] for found in _PASSWORD.finditer(text) if not _VARIABLE.fullmatch(found["password"])]


def as_variable(url: str, name: str) -> str:
    return _PASSWORD.sub(lambda found: f"{found['before']}${{{name}}}", url)
