"""Tests in this directory run inside `private-node.sh`, and skip anywhere else."""

import os
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
PASSED = pytest.StashKey[bool]()
collect_ignore = ["cluster", "programs", "systemd"]  # They need more, and run only when named.


def pytest_collection_modifyitems(items):
    private = os.path.exists("/run/private-node")
    emulated = os.environ.get("CSUPERVISOR_TEST_EMULATED") == "1"
    for item in items:
        if not item.path.is_relative_to(HERE):
            continue
        if not private:
            item.add_marker(pytest.mark.skip(reason="needs root and integration/private-node.sh"))
        elif emulated and item.get_closest_marker("native"):
            item.add_marker(pytest.mark.skip(reason="left to the run on a real CPU"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.when == "call":
        item.stash[PASSED] = report.passed
    return report


@pytest.fixture
def node(request):
    """A node under the stand-in craned. After a test that passed, its jobs end and must leave nothing."""
    # Imported late, so that tests which fork can run without grpcio in the process.
    from .standins import Node

    with Node(keep_template=True) as node:
        yield node
        try:
            if request.node.stash.get(PASSED, False):
                for job in node.jobs:
                    if job.steps and not job.ended:
                        job.end()
                assert node.leftovers() == []
        finally:
            print(node.craned.output)
            for supervisor in node.craned.supervisors:
                if supervisor.log.is_file():
                    print(f"--- {supervisor.log}\n{supervisor.log.read_text(errors='replace')[-3000:]}")


@pytest.fixture
def users_can_run_it():
    from tests.harness import CSUPERVISOR

    from .local import becoming

    if subprocess.run([*becoming("alice"), CSUPERVISOR, "--version"], capture_output=True).returncode:
        pytest.skip("only root can read this installation")


@pytest.fixture
def job(node):
    """Job 42 of alice, with no hooks and its extern step Running."""
    return node.job().start()


@pytest.fixture(params=["run", "batch"])
def door(request):
    """One way to play a job; see `doors.py`."""
    from .doors import Batch, Crun, Run
    from .local import local_site

    with local_site() as site:
        if request.param == "run":
            yield Run(site)
            return
        node = request.getfixturevalue("node")
        yield (door := {"batch": Batch, "crun": Crun}[request.param](site, node))
        if door.wrapper:
            node.end_template()
