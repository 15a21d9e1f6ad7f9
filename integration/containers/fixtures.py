"""pytest's fixtures for a containerd."""

from contextlib import suppress

import pytest

from ..standins import until
from .containerd import Containerd, installed


def with_containerd(release):
    """Two fixtures for a module to keep as `containerd` and `runtime`. Tests ask for the second."""

    @pytest.fixture(scope="module")
    def containerd():
        if not installed(release):
            pytest.skip(f"needs the containerd '{release}', which scripts/setup.sh fetches on Debian")
        with Containerd(release) as containerd:
            yield containerd

    @pytest.fixture
    def runtime(containerd, request):
        """After a test, its jobs end and must leave nothing in the runtime."""
        containerd.reset()
        node = request.getfixturevalue("node")  # only now, or it would take containerd for a leftover
        yield containerd
        for job in node.jobs:
            if job.steps and not job.ended:
                for step in job.steps[1:]:
                    if not step.exited_at:  # the test has failed
                        step.terminate()
                job.end()
        if not containerd.running:
            containerd.start(node)
        with suppress(TimeoutError):
            until(lambda: not containerd.leftovers())
        left = containerd.leftovers()
        containerd.reset()
        assert left == []

    return containerd, runtime
