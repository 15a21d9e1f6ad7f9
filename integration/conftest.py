"""Tests in this directory run inside `private-node.sh`, and skip anywhere else."""

import os
from pathlib import Path

import pytest

HERE = Path(__file__).parent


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
