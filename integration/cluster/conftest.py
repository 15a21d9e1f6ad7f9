"""The fixtures that start clusters, and the options that say with what."""

import itertools
import os
from pathlib import Path

import pytest

from ..conftest import PASSED
from ..standins import CSUPERVISOR
from ..standins.probes import Gate
from .cluster import Cluster, wipe
from .seed import make_seed
from .site import MODES, Site


def pytest_addoption(parser):
    parser.addoption("--crane", metavar="PREFIX", help="where CraneSched is installed")
    parser.addoption(
        "--supervisor", metavar="PATH", default=CSUPERVISOR, help="another one, such as upstream's"
    )
    parser.addoption("--debs", nargs=2, metavar=("OLD", "NEW"), help="for test_upgrade.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("ours") and item.config.getoption("supervisor") != CSUPERVISOR:
        pytest.skip("about what only this supervisor has")


@pytest.fixture(scope="session")
def prefix(request):
    return Path(request.config.getoption("crane") or pytest.exit("name CraneSched's prefix with --crane"))


@pytest.fixture(scope="session")
def seed(prefix):
    return make_seed(prefix)


@pytest.fixture
def start(request, prefix, seed):
    """Starts the test's cluster, with the fields of `Site`. After a test that passed, checks what it left."""
    mongo, controller_files = seed
    clusters = []

    def start(*, short_ids=False, **fields):
        site = Site(os.path.abspath(request.config.getoption("supervisor")), **fields)
        clusters.append(Cluster(prefix, site, None if short_ids else controller_files))
        return clusters[0].start()

    mongo.restore()
    wipe()
    yield start
    for cluster in clusters:
        try:
            if request.node.stash.get(PASSED, False):
                assert cluster.settle() == []
        finally:
            cluster.print_logs()
            cluster.destroy()


@pytest.fixture
def gate(start):
    """Makes gates, at which scripts wait."""
    numbers, gates = itertools.count(), []

    def gate():
        gates.append(Gate(next(numbers)))
        return gates[-1]

    yield gate
    for one in gates:
        one.open()


@pytest.fixture(params=MODES)
def mode(request):
    return request.param


@pytest.fixture(params=[1, 2], ids=["one-node", "two-nodes"])
def nodes(request):
    return request.param
