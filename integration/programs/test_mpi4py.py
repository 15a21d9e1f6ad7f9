"""The programs of `asks.py` under three MPI libraries, on three uneven nodes and on one."""

import os
from pathlib import Path

import pytest

from ..local import local_site
from ..test_mpi_nodes import NODE_OF, cluster, finish, nodes, printed, results, said, start  # noqa: F401

pytestmark = pytest.mark.together

ASKS = Path(__file__).with_name("asks.py")
BUILD = Path(__file__).parents[2] / "build"  # see scripts/programs.sh
PYTHONS = {
    "openmpi4": "/usr/bin/python3",
    "openmpi5": BUILD / "openmpi5/bin/python",
    "mpich5": BUILD / "mpich5/bin/python",
}
# UCX's TCP transport can hang in MPI_Finalize, under mpirun too.
TRANSPORTS = {"OMPI_MCA_pml": "ob1", "MPIR_CVAR_CH4_NETMOD": "ofi", "FI_PROVIDER": "tcp"}
OWN_LIBPMIX = {"CRANE_PMIX_LIBRARY": str(BUILD / "openmpi5/lib/libpmix.so.2")}
RANKS = range(len(NODE_OF))

each_library = pytest.mark.parametrize("library", PYTHONS)


@pytest.fixture
def play(cluster):  # noqa: F811
    def play(library, name, options="", **env):
        start(cluster, f"{PYTHONS[library]} {options} {ASKS} {name}", **TRANSPORTS, **env)
        return finish(cluster.nodes)

    return play


@pytest.fixture
def site():
    with local_site() as site:
        site.env |= TRANSPORTS
        yield site


def answers(ends):
    assert results(ends) == [("Completed", 0)] * 3
    return [line.rstrip().partition(" ")[2] for line in printed(ends)]


@each_library
def test_a_name_that_one_rank_publishes_is_found_on_every_node_until_it_is_withdrawn(play, library):
    assert answers(play(library, "names")) == ["(True, 'somewhere', True)"] * len(RANKS)


@each_library
def test_some_ranks_connect_to_others_without_the_first_node(play, library):
    odd, even = [[1, 3, 5]] * 2, [[2, 4]] * 2
    assert answers(play(library, "connect")) == [
        "[]",
        *(str(even if rank % 2 else odd) for rank in RANKS[1:]),
    ]


@pytest.mark.parametrize("library", ["openmpi5", "mpich5"])
def test_a_session_makes_communicators_of_all_ranks_and_of_some(play, library):
    ends = play(library, "sessions", **OWN_LIBPMIX)
    assert answers(ends) == [f"(True, [15, {9 if rank % 2 else 6}])" for rank in RANKS]


def test_a_session_works_on_one_node(site):
    done = site.call("run", "--mpi", "pmix", "-n2", PYTHONS["openmpi5"], ASKS, "sessions", env=OWN_LIBPMIX)
    assert (done.status, sorted(done.stdout.splitlines())) == (0, ["0 (True, [1, 0])", "1 (True, [1, 1])"])


@each_library
def test_a_spawn_is_an_error_that_the_program_outlives(play, library):
    ends = play(library, "spawn")
    (line,) = set(said(ends))
    assert answers(ends) == ["(True, True, 6)"] * len(RANKS) and "use mpirun" in line


@each_library
def test_a_pool_that_would_wait_for_ever_is_ended_with_advice_that_works(site, library):
    done = site.call("run", "--mpi", "pmix", PYTHONS[library], ASKS, "pool")
    assert done.status == 125 and done.said("python -m mpi4py.futures")
    done = site.call("run", "--mpi", "pmix", "-n2", PYTHONS[library], "-m", "mpi4py.futures", ASKS, "pool")
    assert (done.status, done.stdout) == (0, "0 [1, 2]\n")


@each_library
def test_the_librarys_words_on_a_fatal_error_reach_the_user(play, library):
    ends = play(library, "truncate")
    assert {status for status, _ in results(ends)} == {"Failed"}
    assert "message truncated" in ends[NODE_OF[1]]["stderr"].lower()


def test_those_words_are_added_to_a_file(site):
    site.call("run", "--mpi", "pmix", "-n2", "-e", "errors", PYTHONS["openmpi5"], ASKS, "truncate")
    assert (site.directory / "errors").read_text().count("MPI_ERR_TRUNCATE") == 1


def test_mpich_5_leaves_no_shared_memory_when_it_is_killed(site):
    program = (
        "from mpi4py import MPI; MPI.COMM_WORLD.Barrier(); print(open('/proc/self/maps').read(), flush=True)"
    )
    done = site.call(
        "run", "--mpi", "pmix", "-n2", PYTHONS["mpich5"], "-c", f"{program}; MPI.COMM_WORLD.Abort(3)"
    )
    shared = {word for word in done.stdout.split() if word.startswith("/dev/shm/mpich_shm_")}
    assert done.status == 3 and shared and not any(map(os.path.exists, shared))


@each_library
def test_a_script_that_is_started_without_mpi_is_told_so(site, library):
    done = site.call("run", "-n2", PYTHONS[library], ASKS, "plain", env={"OMPI_MCA_btl": "self"})
    assert (done.status, sorted(done.stdout.splitlines())) == (0, ["0 (1, 0)", "1 (1, 0)"])
    assert done.said("2 jobs of size 1")
