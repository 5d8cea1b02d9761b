"""A pytest plug-in: the recorded times say which tests are `slow`, and start the longest first."""

import json
from collections import Counter
from pathlib import Path

import pytest

FILE = Path(__file__).parents[1] / "durations.json"
SLOW_SECONDS = 0.75
# These go first, so that no worker is left with one at the end. The rest keep their order, and so share fixtures.
LONG_SECONDS = 30


def name_of(node_id):
    """Without the group that xdist appends."""
    return node_id.removeprefix("tests/").partition("@")[0]


class Recorder:
    def __init__(self):
        self.seconds = Counter()

    def pytest_runtest_logreport(self, report):
        self.seconds[name_of(report.nodeid)] += report.duration

    def pytest_sessionfinish(self):
        slow = {name: round(seconds, 1) for name, seconds in sorted(self.seconds.items()) if seconds >= SLOW_SECONDS}
        FILE.write_text(json.dumps(slow, indent=0) + "\n")


def pytest_addoption(parser):
    parser.addoption("--record-durations", action="store_true", help=f"write the slow tests' times to {FILE.name}")


def pytest_configure(config):
    if config.getoption("--record-durations") and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Recorder())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seconds = Counter(json.loads(FILE.read_text()))
    for item in items:
        if seconds[name_of(item.nodeid)] or "network" in item.keywords:
            item.add_marker(pytest.mark.slow)
    # The tests of a group share what they build, and stay in order.
    items.sort(key=lambda item: "xdist_group" in item.keywords or seconds[name_of(item.nodeid)] < LONG_SECONDS)
