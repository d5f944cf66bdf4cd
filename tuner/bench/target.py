"""The server under load: how to reach it, and what to ask of it."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx
import msgspec
import numpy as np

from tune.engine.errors import ConfigError, EngineError
from tune.engine.models import hub
from tune.tuner.recipe.schema import Recipe, Workload


@dataclass(frozen=True)
class Target:
    url: httpx.URL  # of the completions route
    model: str
    vocab_size: int
    headers: dict[str, str]

    def random_bodies(self, workload: Workload) -> Callable[[], bytes]:
        """Returns a maker of requests. It is never seeded, so that no run meets another's prompts in a cache."""
        generator = np.random.default_rng()
        fixed = {"model": self.model, "max_tokens": workload.output_len, "temperature": 0, "ignore_eos": True}
        fixed |= {"stream": True, "stream_options": {"include_usage": True}}
        return lambda: msgspec.json.encode(
            fixed | {"prompt": generator.integers(self.vocab_size, size=workload.input_len).tolist()}
        )


def connect(base_url: str, recipe: Recipe) -> Target:
    """Asks a server what it serves, and checks that the workload fits."""
    root = base_url.rstrip("/").removesuffix("/v1")
    headers = authorization()
    cards = model_cards(root, headers)
    wanted = [name for name in (*recipe.server.served_model_name, recipe.model.name) if name in cards]
    if not wanted and len(cards) != 1:
        raise ConfigError(f"{root} serves {', '.join(cards) or 'no model'}; choose with server.served_model_name=NAME")
    name = wanted[0] if wanted else next(iter(cards))
    length, limit = recipe.workload.input_len + recipe.workload.output_len, cards[name].get("max_model_len")
    if limit and length > limit:
        raise ConfigError(f"the workload's requests have {length} tokens, and the server takes at most {limit}")
    vocab_size = cards[name].get("vocab_size")
    vocab_size = vocab_size or hub.read_config(recipe.model, hub.locate(recipe.model, weights=False))["vocab_size"]
    return Target(httpx.URL(f"{root}/v1/completions"), name, vocab_size, headers)


def authorization() -> dict[str, str]:
    key = os.environ.get("TUNE_API_KEY")
    return {"Authorization": f"Bearer {key}"} if key else {}


def model_cards(root: str, headers: dict[str, str]) -> dict[str, dict[str, Any]]:
    try:
        # No proxy, since the load itself goes straight to the server.
        response = httpx.get(f"{root}/v1/models", headers=headers, timeout=10, trust_env=False)
    except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
        raise ConfigError(f"--base-url {root}: expected a URL such as http://127.0.0.1:8000") from error
    except httpx.HTTPError as error:
        raise EngineError(f"cannot reach {root}: {error or type(error).__name__}") from error
    if response.status_code in (401, 403):
        raise ConfigError(f"{root} refused the API key (HTTP {response.status_code}); set TUNE_API_KEY")
    try:
        return {card["id"]: card for card in response.raise_for_status().json()["data"]}
    except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
        raise EngineError(f"{root}/v1/models gave HTTP {response.status_code} and no list of models") from error
