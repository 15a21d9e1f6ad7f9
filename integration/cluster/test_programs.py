"""Jobs with GPUs, MPI and containers."""

from pathlib import Path

import pytest

from tests.mpi import LIBRARIES, compiled, expected

from ..containers import BOX, Containerd, Registry, installed
from ..standins import HOME, V2
from .site import GPUS, gpus
from .test_access import tls  # noqa: F401

OPENS = f"for n in 0 1; do (: <{GPUS}/nvidia$n) 2>/dev/null && echo $n; done; true"

MPI = {
    "CRANE_MPI_TYPE": "pmix",
    "OMPI_MCA_btl_tcp_if_include": "lo",
}  # --mpi needs a cranectld built with PMIx

needs_containerd = pytest.mark.skipif(
    not installed(), reason="needs the containerd that scripts/setup.sh fetches on Debian"
)


@pytest.mark.ours
def test_hooks_and_tasks_are_told_of_the_jobs_gpu(start, mode):
    cluster = start(mode=mode, prolog="#CHOOK --outside-job", epilog="", node=gpus(2))
    job = cluster.cbatch("echo $CUDA_VISIBLE_DEVICES", "--gres", "gpu:1")
    assert (job.result(), job.output) == (("Completed", 0), "0\n")
    prolog, epilog = (cluster.seen[f"{hook}@node1"].env for hook in ("Prolog", "Epilog"))
    assert prolog["CRANE_JOB_DEVICES"] == f"{GPUS}/nvidia{epilog['CRANE_JOB_GPUS']}"
    assert "CUDA_VISIBLE_DEVICES" not in prolog


@pytest.mark.skipif(V2, reason="on v2 that depends on whether craned was built with BPF")
def test_two_jobs_can_each_open_only_their_own_gpu(start, gate):
    running, cluster = gate(), start(node=gpus(2))
    jobs = [cluster.cbatch(f"{running}; {OPENS}", "--gres", "gpu:1") for _ in range(2)]
    running.reached(2)
    running.open()
    assert [job.result() for job in jobs] == [("Completed", 0)] * 2
    assert sorted(job.output for job in jobs) == ["0\n", "1\n"]


@pytest.mark.ours
@pytest.mark.parametrize("library", LIBRARIES)
def test_mpi_ranks_find_each_other(start, library, nodes):
    cluster = start(nodes=nodes)
    (program := Path(HOME, "ranks")).write_bytes(compiled(library))
    program.chmod(0o755)
    options = [f"-N{nodes}", "--ntasks-per-node", 2, "--mem", "800M"]
    # Between nodes MPICH uses UCX's TCP transport, and then often hangs in MPI_Finalize, under mpirun too.
    is_held = (library, nodes) == ("mpich", 2)
    crun = cluster.crun(*options, f"{program} {'hold' if is_held else ''}", env=MPI)
    lines = sorted(crun.read_line() for _ in range(2 * nodes))
    assert lines == expected(sorted([*range(nodes)] * 2))
    if is_held:
        crun.job.cancel()
    assert crun.finish().job.result()[0] == ("Cancelled" if is_held else "Completed"), crun.stderr


@pytest.mark.ours
@pytest.mark.parametrize("has_tls", [False, True], ids=["plain", "TLS"])
def test_a_requeued_job_repeats_its_mpi_step(request, start, gate, has_tls):
    held, cluster = gate(), start(nodes=3, tls=has_tls and request.getfixturevalue("tls"))
    step = "CRANE_PMIX_TIMEOUT=5 CRANE_MPI_TYPE=pmix crun --quiet -N3 -c1 --mem 100M printenv PMI_SIZE"
    job = cluster.cbatch(f"{step}; {held}", "-N3", "--open-mode", "append")
    held.reached()
    job.control("requeue")
    held.reached(2)
    held.open()
    job.wait_for("Completed")
    assert job.output.split().count("3") == 6, job.output


def using(runtime):
    endpoints = dict.fromkeys(["RuntimeEndpoint", "ImageEndpoint"], str(runtime.socket))
    settings = {"Enabled": True, "UserNsEnabledByDefault": False, "TempDir": "supervisor/containers/"}
    return {"Container": settings | endpoints}


@needs_containerd
def test_ccon_runs_a_container_with_the_hooks(start):
    runtime = Containerd()
    cluster = start(
        prolog="",
        epilog="",
        hooks={"TaskProlog": "echo export FROM=TaskProlog"},
        config=using(runtime),
        runtime=runtime,
    )
    job = cluster.ccon(
        "--network", "host", "--pull-policy", "Never", BOX, "/bin/sh", "-c", "echo $FROM; exit 3"
    )
    assert job.result() == ("Failed", 3)
    assert (
        cluster.login.run("ccon", "logs", "--target-node", "node1", f"{job.id}.1", user="alice").stdout
        == "TaskProlog\n"
    )
    assert (cluster.settle(), runtime.leftovers()) == ([], [])
    assert cluster.seen.names == ["Prolog@node1", "TaskProlog@node1", "Epilog@node1"]


@needs_containerd
def test_ccon_pulls_a_private_image_once_its_user_has_logged_in(start):
    runtime = Containerd()
    cluster = start(config=using(runtime), runtime=runtime)
    with Registry("alice", "s3cret-word") as registry:
        arguments = ["--network", "host", f"{registry.host}/own:1", "/bin/true"]
        assert cluster.ccon(*arguments).result()[0] == "Failed"
        assert registry.requests
        cluster.login.run("ccon", "login", "-u", "alice", "-p", "s3cret-word", registry.host, user="alice")
        assert cluster.ccon(*arguments).result() == ("Completed", 0)
    assert (cluster.settle(), runtime.leftovers()) == ([], [])
    assert "s3cret" not in cluster.nodes[0].logged()


@pytest.mark.ours
def test_slurms_names_agree_with_where_the_ranks_are_on_two_uneven_nodes(start):
    cluster = start(nodes=2, config={"EnableSlurmCompatibleEnv": True})
    names = ["PROCID", "LOCALID", "NODEID", "TASKS_PER_NODE", "STEP_NODELIST", "NODELIST"]
    task = cluster.script(
        "tell", "echo $HOSTNAME $CRANE_STEP_NODELIST " + " ".join(f"$SLURM_{n}" for n in names)
    )
    job = cluster.cbatch(f"crun --quiet -N2 -n3 --mem 50M {task}", "-N2", "-n3")
    assert job.result() == ("Completed", 0)
    rows = sorted((line.split() for line in job.output.splitlines()), key=lambda row: row[2])
    hosts = [row[0] for row in rows]
    order = list(dict.fromkeys(hosts))
    shared = [
        ",".join(str(hosts.count(host)) for host in order),
        *["node[1-2]" if order[0] == "node1" else "node[2,1]"] * 2,
    ]
    assert len(order) == 2 and rows == [
        [host, ";".join(order), str(rank), str(hosts[:rank].count(host)), str(order.index(host)), *shared]
        for rank, host in enumerate(hosts)
    ]
