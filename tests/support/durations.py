"""A pytest plugin that hands the workers the longest files first, so that they finish at about the same time.

tests/durations.json has the seconds that each file's quick and slow tests took. It need not be exact, and a file that
it lacks goes first. To renew it: PYTEST_ADDOPTS=--record-durations make test-all
"""

import json
import math
from collections import Counter, defaultdict
from pathlib import Path

import pytest

FILE = Path(__file__).parents[1] / "durations.json"


def pytest_addoption(parser):
    parser.addoption("--record-durations", action="store_true", help="write each file's time to tests/durations.json")


def pytest_configure(config):
    if config.getoption("record_durations") and not _is_worker(config):
        config.pluginmanager.register(Recorder())


@pytest.hookimpl(trylast=True)  # after -m has deselected
def pytest_collection_modifyitems(config, items):
    if not _is_worker(config):
        return
    recorded = json.loads(FILE.read_text())
    suites_of_file = defaultdict(set)
    for item in items:
        suites_of_file[_file_of(item)].add(_suite_of(item))

    def seconds_of_its_file(item):
        file = _file_of(item)
        return sum(recorded[suite].get(file, math.inf) for suite in suites_of_file[file])

    items.sort(key=seconds_of_its_file, reverse=True)  # stable, so a file's tests keep their order


class Recorder:
    """Adds up the time of each file's tests and fixtures, and writes it at the end."""

    def __init__(self):
        self._seconds = defaultdict(Counter)

    def pytest_runtest_logreport(self, report):
        if "alone" not in report.keywords:  # those are not shared out
            self._seconds[_suite_of(report)][_file_of(report)] += report.duration

    def pytest_sessionfinish(self, session):
        recorded = json.loads(FILE.read_text())
        for suite, before in recorded.items():
            kept = {file: seconds for file, seconds in before.items() if (session.config.rootpath / file).exists()}
            recorded[suite] = kept | {file: round(seconds) for file, seconds in self._seconds[suite].items()}
        FILE.write_text(json.dumps(recorded, indent=2, sort_keys=True) + "\n")


def _is_worker(config):
    return hasattr(config, "workerinput")


def _file_of(test):
    return test.nodeid.partition("::")[0]


def _suite_of(test):
    return "slow" if "slow" in test.keywords else "quick"
