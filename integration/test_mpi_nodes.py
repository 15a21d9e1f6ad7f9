"""MPI steps across three nodes, each in namespaces of its own."""

import itertools
from pathlib import Path

import pytest

from csupervisor.mpi import pmix_server
from tests.mpi import LIBRARIES, PMI, compiled, expected, ours

from .standins import HOME, until

pytestmark = [pytest.mark.native, pytest.mark.together]

NODE_OF = [0, 1, 1, 2, 2, 2]
JOB_IDS = itertools.count(100)
each_library = pytest.mark.parametrize("library", LIBRARIES)
each_placement = pytest.mark.parametrize("node_of", [NODE_OF, [2, 0, 1, 2, 0]], ids=["blocks", "scattered"])


@pytest.fixture(scope="module")
def nodes():
    from .standins.cluster import Cluster

    with Cluster(3) as cluster:
        for node, library in itertools.product(cluster.nodes, LIBRARIES):
            node.install(f"/tmp/{library}", compiled(library))
        yield cluster


@pytest.fixture
def cluster(nodes):
    yield nodes
    for node in nodes.nodes:
        print(f"--- {node.name}\n{node.wipe()}")


def start(cluster, command, node_of=NODE_OF, *, held=(), job_id=0, **env):
    """Executes the step on all nodes but the `held`. Returns the job's id."""
    job_id = job_id or next(JOB_IDS)
    for node in cluster.nodes:
        # UCX takes nodes with one kernel for one machine. Open MPI 5 does not start without a HOME.
        node.start(job_id, command, node_of, {"UCX_TLS": "tcp,self", "HOME": HOME, **env})
    for node in cluster.nodes:
        if node.name not in held:
            node.step("execute")
    return job_id


def finish(nodes):
    ends = [node.finish() for node in nodes]
    print(*(end["stderr"] for end in ends))
    assert [end["left"] for end in ends] == [[]] * len(ends)
    return ends


def results(ends):
    return [end["result"] for end in ends]


def printed(ends):
    return [line for _, line in sorted(item for end in ends for item in end["stdout"].items())]


def said(ends):
    return [line for end in ends for line in ours(end["stderr"])]


@each_placement
def test_open_mpi_makes_one_world_of_uneven_nodes(cluster, node_of):
    start(cluster, "/tmp/openmpi", node_of)
    ends = finish(cluster.nodes)
    assert (results(ends), printed(ends), said(ends)) == ([("Completed", 0)] * 3, expected(node_of), [])


@each_placement
def test_mpich_makes_one_world_of_uneven_nodes(cluster, node_of):
    """It is cancelled: over UCX's TCP, MPICH 4.0 often hangs in MPI_Finalize, under its own mpirun too."""
    start(cluster, "/tmp/mpich hold", node_of)
    for node in cluster.nodes:
        node.wait_for_output(b"sum")
    cluster.nodes[0].step("terminate")
    assert printed(finish(cluster.nodes)) == expected(node_of)


def test_pmi_carries_values_between_nodes_up_to_its_finalize(cluster):
    requests = 'ask "cmd=put key=k$PMI_RANK value=from $PMI_RANK"; ask cmd=barrier_in'
    start(
        cluster,
        f"{PMI}init; {{ {requests}; }} >/dev/null; ask cmd=get key=k$((5 - PMI_RANK)); ask cmd=finalize",
    )
    ends = finish(cluster.nodes)
    assert results(ends) == [("Completed", 0)] * 3
    assert printed(ends) == [
        f"cmd=get_result rc=0 value=from {5 - n}\ncmd=finalize_ack rc=0\n" for n in range(6)
    ]


def test_a_ring_of_pmi_2_passes_through_every_node(cluster):
    ring = "cmd=ring;ring-count=1;ring-left=to-left-of-$PMI_RANK;ring-right=to-right-of-$PMI_RANK;"
    send = f'ask cmd=init pmi_version=2 >/dev/null; r="{ring}"; printf %-6d%s ${{#r}} $r >&$PMI_FD'
    start(cluster, f"{PMI}{send}; read -rN6 length <&$PMI_FD; head -c $length <&$PMI_FD")
    reply = "cmd=ring-response;ring-count={};ring-left=to-right-of-{};ring-right=to-left-of-{};rc=0;"
    assert printed(finish(cluster.nodes)) == [reply.format(n, (n - 1) % 6, (n + 1) % 6) for n in range(6)]


@pytest.mark.parametrize("where", ["NodeHostname: 'host[1-3]'", "NodeAddr: '10.77.0.[1-3]'"])
def test_nodes_whose_names_do_not_resolve_are_found_through_the_config(cluster, where):
    for node in cluster.nodes:
        node.rename_hosts(f"Nodes: [{{name: 'node[1-3]', {where}}}]\n")
    start(cluster, "true")
    assert results(finish(cluster.nodes)) == [("Completed", 0)] * 3


def test_open_mpi_can_fetch_each_peers_data_on_demand(cluster):
    on_demand = {"OMPI_MCA_pmix_base_async_modex": "1", "OMPI_MCA_pmix_base_collect_data": "0"}
    start(cluster, "/tmp/openmpi", [0, 1, 2], **on_demand)  # ranks that shared a node would race
    assert printed(finish(cluster.nodes)) == expected([0, 1, 2])


@pytest.mark.parametrize(
    ("lists", "seen"),
    [("0,1 2,3,4", ["0 1"] * 2 + ["2 3 4"] * 3 + [""]), ("0,1,2,3,4,5", ["0 1 2 3 4 5"] * 6)],
    ids=["some", "all"],
)
def test_fences_among_listed_ranks_carry_their_data(cluster, lists, seen):
    for node in cluster.nodes:
        node.install("/tmp/pmix_server.py", Path(pmix_server.__file__).read_bytes())
        node.install("/tmp/fences.py", Path(__file__).with_name("fences.py").read_bytes())
    start(cluster, f"/usr/bin/python3 -B /tmp/fences.py {lists}")
    ends = finish(cluster.nodes)
    assert results(ends) == [("Completed", 0)] * 3
    assert [line.rstrip() for line in printed(ends)] == seen


@pytest.mark.parametrize(
    ("command", "code", "words"),
    [
        ("openmpi abort 4 7", 7, "rank 4 on node3 called MPI_Abort with code 7"),
        ("mpich abort 0 9", 9, "rank 0 on node1 called MPI_Abort with code 9"),
        ("openmpi exit 2 5", 5, "rank 2 on node2 ended before MPI_Finalize: exited 5"),
    ],
)
def test_one_ranks_end_is_the_steps_on_every_node(cluster, command, code, words):
    start(cluster, f"/tmp/{command}")
    ends = finish(cluster.nodes)
    (line,) = said(ends)
    assert results(ends) == [("Failed", code)] * 3
    assert words in line and all(words in end["reason"] for end in ends)
    assert [status for end in ends for status in end["exits"].values()] == [code] * len(NODE_OF)


def test_a_node_whose_ranks_never_initialize_does_not_leave_the_others_waiting(cluster):
    start(cluster, "((PMI_RANK == 0)) || exec /tmp/openmpi")
    ends = finish(cluster.nodes)
    (line,) = said(ends)
    assert results(ends)[1:] == [("Failed", 1)] * 2 and "rank 0 on node1 ended without the MPI_Init" in line


def test_a_node_that_has_yet_to_start_its_ranks_does_not_repeat_the_line(cluster):
    cluster.nodes[2].hang("/tmp/hung.conf")
    start(cluster, f"{PMI}init; exit 5", [0, 1, 2], PMIX_MCA_mca_base_param_files="/tmp/hung.conf")
    ends = finish(cluster.nodes)
    (line,) = said(ends)
    assert results(ends) == [("Failed", 5)] * 3 and "ended before MPI_Finalize" in line


@each_library
def test_a_cancel_inside_mpi_init_is_a_cancel_on_every_node_though_only_one_has_heard(cluster, library):
    # Rank 0 never calls MPI_Init, so the others cannot leave it. They have entered once they have threads.
    entered = "until (($(ls /proc/$$/task | wc -l) > 1)); do sleep 0.05; done; echo in"
    start(cluster, f"((PMI_RANK)) || {{ echo in; exec sleep 200; }}; ({entered}) & exec /tmp/{library} hold")
    for node in cluster.nodes:
        node.wait_for_output(b"in\n")
    cluster.nodes[2].step("terminate")
    ends = finish(cluster.nodes)
    assert (results(ends), printed(ends)) == ([("Cancelled", 265)] * 3, ["in\n"] * len(NODE_OF))


def test_a_node_that_never_comes_is_named_by_the_others(cluster):
    start(cluster, "echo started", held=["node2"], CRANE_PMIX_TIMEOUT="1")
    ends = finish(cluster.nodes[::2])
    assert (results(ends), printed(ends)) == ([("Failed", 331)] * 2, [])
    assert {end["reason"] for end in ends} == {"node2 did not join the step within 1 s"}
    assert "node2 did not join" in said(ends)[0]


def test_the_variable_spans_nodes_also_in_the_next_run_of_a_requeued_job(cluster):
    job_id = start(cluster, "/tmp/openmpi", CRANE_MPI_TYPE="pmix")
    assert printed(finish(cluster.nodes)) == expected(NODE_OF)
    for node in cluster.nodes:
        node.wipe()
    start(cluster, "/tmp/openmpi", job_id=job_id, CRANE_MPI_TYPE="pmix")
    assert printed(finish(cluster.nodes)) == expected(NODE_OF)


def test_a_cancel_ends_the_wait_for_other_nodes(cluster):
    start(cluster, "echo started", held=["node2", "node3"])
    until(cluster.nodes[1].cards)
    cluster.nodes[0].step("terminate")
    assert results(finish(cluster.nodes[:1])) == [("Cancelled", 320)]


def test_a_card_that_was_not_taken_is_sent_again(cluster):
    for node in cluster.nodes:
        node.refuse(2)
    start(cluster, "true")
    assert results(finish(cluster.nodes)) == [("Completed", 0)] * 3
    assert [node.refuse(0) for node in cluster.nodes] == [0] * 3


def test_a_killed_supervisor_ends_the_step_on_the_other_nodes(cluster):
    start(cluster, "/tmp/openmpi hold")
    cluster.nodes[1].wait_for_output(b"sum")
    cluster.nodes[1].step("kill_worker")
    first, _, third = finish(cluster.nodes)
    assert results([first, third]) == [("Failed", 331)] * 2
    assert "the supervisor on node2" in third["reason"]


def test_a_connection_without_the_secret_gets_nothing_and_holds_no_one_up(cluster):
    from csupervisor.mpi.tree import CARD, MAX_STRANGERS

    start(cluster, "true", held=["node2", "node3"])
    _, port, _ = CARD.unpack(until(lambda: cluster.nodes[1].cards().get("node1")))
    other = cluster.nodes[1]
    for _ in range(MAX_STRANGERS + 5):
        other.knock("node1", port, b"")
    other.knock("node1", port, bytes(32))
    for node in cluster.nodes[1:]:
        node.step("execute")
    assert results(finish(cluster.nodes)) == [("Completed", 0)] * 3
    assert set(other.answers()) == {b""}
