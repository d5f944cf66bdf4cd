"""Marks some of a parametrized test's cases as slow, so that `make test` runs only the others."""

import pytest


def slow(*values):
    """Returns one case that is marked slow."""
    return pytest.param(*values, marks=pytest.mark.slow)


def slow_except(cases, quick):
    """Returns the cases of one argument, all marked slow but those in `quick`."""
    cases = list(cases)
    assert all(case in cases for case in quick)
    return [case if case in quick else slow(case) for case in cases]
