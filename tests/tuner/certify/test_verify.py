"""The default budget of `tune verify`."""

from tune.tuner.certify.verify import default_verify_budget_s
from tune.tuner.recipe import files, fingerprints
from tune.tuner.recipe.schema import Certificate


def test_the_default_budget_allows_for_the_requests_that_the_certificate_took():
    recipe = files.load(["smollm2", "slo.p99_e2e=500ms"]).recipe
    found = {"qps": 34, "late_requests": 0, "confidence": 0.95, "date": "2026-01-01"}
    found["fingerprints"] = fingerprints.of(recipe)

    def budget_s(requests, verdict="pass", slo="p99_e2e"):
        earlier = Certificate(verdict=verdict, requests=requests, slos={slo: verdict}, **found)
        return default_verify_budget_s(recipe.model_copy(update={"certificate": earlier}), 34)

    ordinary_s = default_verify_budget_s(recipe, 34)
    assert ordinary_s < 22_540 / 34 < budget_s(22_540) / 2
    assert budget_s(500) == budget_s(22_540, "inconclusive") == budget_s(22_540, slo="p50_e2e") == ordinary_s
    assert budget_s(10**9) == 4 * 3600
