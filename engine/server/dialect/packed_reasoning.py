"""Reasoning in a field that clients treat as opaque and send back. It is only encoded, and hides nothing."""

import base64
import contextlib


def pack_reasoning(prefix: str, text: str) -> str:
    return prefix + base64.b64encode(text.encode()).decode()


def unpack_reasoning(prefix: str, packed: str) -> str:
    """Returns "" for a field that this server did not write."""
    if packed.startswith(prefix):
        with contextlib.suppress(ValueError):
            return base64.b64decode(packed.removeprefix(prefix)).decode()
    return ""
