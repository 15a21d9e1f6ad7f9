"""`ranks.c`, built for each of Debian's MPI libraries, and what it should print."""

import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

LIBRARIES = ["openmpi", "mpich"]
# For a rank in bash. `ask REQUEST` prints the reply.
PMI = """
ask() { echo "$*" >&$PMI_FD; read -r reply <&$PMI_FD; echo "$reply"; }
init() { ask cmd=init pmi_version=1 pmi_subversion=1 >/dev/null; }
"""


@cache
def compiled(library):
    """The executable's bytes. CSUPERVISOR_TEST_OPENMPI or CSUPERVISOR_TEST_MPICH names another mpicc."""
    compiler = os.environ.get(f"CSUPERVISOR_TEST_{library.upper()}") or shutil.which(f"mpicc.{library}")
    if not compiler:
        pytest.skip(f"needs mpicc.{library}")
    with tempfile.TemporaryDirectory() as directory:
        program = Path(directory, "ranks")
        subprocess.run([compiler, "-o", program, Path(__file__).with_name("ranks.c")], check=True)
        return program.read_bytes()


def expected(node_of):
    """Each rank's line, given each rank's node."""
    size = len(node_of)
    return [
        f"rank {rank} of {size}, {node_of.count(node)} here, got {(rank - 1) % size}, sum {sum(range(size))}\n"
        for rank, node in enumerate(node_of)
    ]


def ours(stderr):
    """Our lines, among the library's."""
    return [line.partition("csupervisor: ")[2] for line in stderr.splitlines() if "csupervisor: " in line]
