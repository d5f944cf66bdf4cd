"""`tune verify`: one attempt at a certificate, for a recipe or for a server that is already running."""

import time
from contextlib import closing
from dataclasses import dataclass

from tune.engine.errors import ConfigError
from tune.tuner.certify.attempt import Attempt, attempt
from tune.tuner.certify.certify import fresh_seed
from tune.tuner.certify.evidence import Evidence
from tune.tuner.certify.sequential_test import RISK, SloResult
from tune.tuner.recipe import fingerprints
from tune.tuner.recipe.schema import Recipe
from tune.tuner.search.method import Observer
from tune.tuner.search.space import Space
from tune.tuner.trial import outside_load as outside
from tune.tuner.trial.server import Server, TrialServer, reach
from tune.tuner.workload import traffic
from tune.tuner.workload.dataset import Dataset

_WRAP_UP_S = 2.0
_START_S, _LONGEST_S, _FEWEST_REQUESTS = 180.0, 4 * 3600.0, 2000
_REPEAT_SLACK = 3  # the requests that a pass takes vary about this much between runs


def rate_of(recipe: Recipe, qps: float | None) -> float:
    if qps is None and recipe.certificate is None:
        raise ConfigError("the recipe has no certificate to take the rate from; give --qps")
    return qps or (recipe.certificate.qps if recipe.certificate else 0)


def default_budget_s(recipe: Recipe, qps: float) -> float:
    """Allows for a server with enough headroom, and with ordinary bursts or those that its certificate met."""
    requests = max(_FEWEST_REQUESTS, *(Evidence(slo).requests_needed(RISK) for slo in recipe.slos))
    if (earlier := recipe.certificate) and earlier.slos == dict.fromkeys(recipe.slo, "pass"):
        requests = max(requests, _REPEAT_SLACK * earlier.requests)
    return min(_START_S + requests / qps, _LONGEST_S)


@dataclass(frozen=True)
class Verified:
    attempt: Attempt
    model: str
    place: str  # the hardware, or else the server's URL
    rows_too_long: int
    startup_s: float


def verify(
    recipe: Recipe,
    qps: float,
    deadline: float,
    observer: Observer,
    base_url: str | None = None,
    model: str | None = None,
) -> Verified:
    dataset, nothing, deadline = (
        Dataset(recipe.workload, recipe.model, observer.note),
        Space({}, {}),
        deadline - _WRAP_UP_S,
    )

    def report(standing: SloResult) -> bool:
        observer.looked(qps, standing)
        return False

    with closing(TrialServer(recipe, dataset, nothing, deadline)) as stage:
        if base_url:
            server = Server(reach(base_url, recipe, dataset, model))
            server.settle(min(deadline, time.monotonic() + 60))
        else:
            outside.refuse_beside_busy_deployments()
            observer.stage("Starting a server")
            server = stage.serve({})
        testing = traffic.split(dataset, recipe.workload.burstiness, server.target.context_len).testing
        observer.stage(f"Certifying {server.target.url} at {qps:g} requests/s")
        done = attempt(
            server,
            testing,
            recipe.slos,
            qps,
            risk=RISK,
            seed=fresh_seed(),
            deadline=deadline,
            give_up=report,
            is_ours=not base_url,
        )
    return Verified(
        done,
        server.target.model,
        f"the server at {server.target.root}" if base_url else fingerprints.hardware(),
        dataset.num_too_long,
        stage.startup_s,
    )
