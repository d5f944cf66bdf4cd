"""Runs a search's kinds of measurement against a scripted server."""

import time

from support.scripted_server import scripted_server
from tune.tuner.bench.target import connect
from tune.tuner.recipe import files
from tune.tuner.trial.server_under_test import ServerUnderTest
from tune.tuner.workload.dataset import Dataset
from tune.tuner.workload.traffic import SampledTraffic


def against(script, measure, slo, *overrides):
    """Returns `measure(server, traffic, slos)`, for a server that answers as `script` does."""
    recipe = files.load([f"slo.{slo}", *overrides]).recipe
    with scripted_server(script) as server:
        traffic = SampledTraffic(Dataset(recipe.workload, recipe.model), 1, None)
        return measure(ServerUnderTest(connect(server.url, recipe)), traffic, recipe.slos)


def quick(exchange):
    exchange.complete()


def slow(exchange):
    exchange.chunk()
    time.sleep(0.1)
    exchange.complete()
