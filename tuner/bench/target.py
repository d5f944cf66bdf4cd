"""The server under load: how to reach it, and how to ask it."""

import base64
import contextlib
import functools
import os
import ssl
from dataclasses import dataclass
from typing import Any

import httpx
import msgspec

from tune.engine.errors import ConfigError, EngineError
from tune.tuner.recipe.passwords import without_passwords
from tune.tuner.recipe.schema import Recipe
from tune.tuner.workload.prompts import Prompts, marked
from tune.tuner.workload.sample import Sample

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


@dataclass(frozen=True)
class Target:
    url: httpx.URL  # of the route
    model: str
    headers: dict[str, str]
    context_len: int | None = None
    vocab_size: int | None = None  # known only where prompts can be token ids
    takes_salt: bool = False
    ignore_eos: bool = True
    root: str | None = None  # of the server
    other_models: frozenset[str] = frozenset()  # to which a logged request may go

    def body(self, sample: Sample, prompts: Prompts) -> bytes:
        body = {"model": self.model, "max_tokens": sample.output_len, "temperature": 0, "stream": True}
        body |= {"stream_options": {"include_usage": True}} | ({"ignore_eos": True} if self.ignore_eos else {})
        if sample.fields:
            body |= sample.fields
            if body["model"] not in self.other_models:
                body["model"] = self.model
        prompt = prompts.make(sample)
        if sample.content is not None and self.takes_salt:
            body["cache_salt"] = prompts.salt(sample)
        elif sample.content is not None:
            prompt = marked(prompt, prompts.salt(sample))
        if not is_chat(self.url.path):
            return msgspec.json.encode(body | {"prompt": prompt})
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return msgspec.json.encode(body | {"messages": messages})


def connect(
    base_url: str, recipe: Recipe, endpoint: str = COMPLETIONS, model: str | None = None, ignore_eos: bool = True
) -> Target:
    """Asks a server what it serves. Without a `model`, takes the recipe's, or else the server's only one."""
    root, headers = root_of(base_url), authorization(base_url)
    cards = model_cards(root, headers)
    wanted = (
        [model] if model else [*recipe.server.served_model_name, recipe.model.name, *(cards if len(cards) == 1 else ())]
    )
    if (name := next((name for name in wanted if name in cards), None)) is None:
        raise ConfigError(
            f"{root} does not serve {wanted[0]}; it serves {', '.join(cards) or 'no model':.500}. "
            "Choose with --served-model-name."
        )
    card = cards[name]
    return Target(
        httpx.URL(f"{root}/{endpoint.lstrip('/')}"),
        name,
        headers,
        context_len=card.get("max_model_len") or (card.get("meta") or {}).get("n_ctx"),
        vocab_size=None if is_chat(endpoint) else card.get("vocab_size"),
        takes_salt=card.get("owned_by") in ("tune", "vllm"),
        ignore_eos=ignore_eos,
        root=root,
        other_models=frozenset(other for other, its in cards.items() if not model or its.get("parent")),
    )


@functools.cache
def tls_context() -> ssl.SSLContext:
    """Trusts the system's authorities, or those in $SSL_CERT_FILE."""
    return ssl.create_default_context()


def root_of(base_url: str) -> str:
    """Leaves out a user and a password, so it can be shown."""
    return str(_parsed(base_url).copy_with(userinfo=b"")).rstrip("/").removesuffix("/v1")


def _parsed(base_url: str) -> httpx.URL:
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL(base_url)
        # After a slash, a # or a ? in a password, the rest of it would pass for a path.
        is_split = "@" in base_url and not url.userinfo and (url.port or url.fragment)
        if url.scheme in ("http", "https") and url.host and not is_split and not url.query:
            return url
    shown = without_passwords(base_url if "://" in base_url else f"://{base_url}").removeprefix("://")
    raise ConfigError(
        f"--base-url {shown}: expected a URL such as http://127.0.0.1:8000, "
        "without a query, and with any password percent-encoded"
    )


def is_chat(route: str) -> bool:
    return route.endswith("/chat/completions")


def authorization(base_url: str) -> dict[str, str]:
    if (url := _parsed(base_url)).userinfo:
        return {"Authorization": "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()}
    key = os.environ.get("TUNE_API_KEY")
    return {"Authorization": f"Bearer {key}"} if key else {}


def model_cards(root: str, headers: dict[str, str]) -> dict[str, dict[str, Any]]:
    try:
        # No proxy, since the load itself goes straight to the server.
        response = httpx.get(f"{root}/v1/models", headers=headers, timeout=10, trust_env=False, verify=tls_context())
    except httpx.HTTPError as error:
        raise EngineError(f"cannot reach {root}: {error or type(error).__name__}") from error
    if response.status_code in (401, 403):
        raise ConfigError(f"{root} refused the API key (HTTP {response.status_code}); set TUNE_API_KEY")
    try:
        return {card["id"]: card for card in response.raise_for_status().json()["data"]}
    except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
        raise EngineError(f"{root}/v1/models gave HTTP {response.status_code} and no list of models") from error
