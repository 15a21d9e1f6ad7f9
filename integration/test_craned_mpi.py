"""MPI steps under craned, on one node."""

import os
import sys
from pathlib import Path

import pytest

from tests.mpi import compiled, expected, ours

from .standins import ALICE, HOME, PROBE, cgroups, processes, until
from .standins.job import resources
from .standins.node import CONFIG

PMIX = {"meta": {"mpi": "pmix"}}


def install(node, library):
    program = node.scratch / "ranks"
    program.write_bytes(compiled(library))
    program.chmod(0o755)
    return program


def printed(crun):
    return [crun.stdout[task].decode() for task in sorted(crun.stdout)]


@pytest.mark.kernel
@pytest.mark.lengthy
def test_the_pmix_server_runs_in_the_job_as_the_user(node, job):
    gate = node.gate()
    step = job.launch(job.crun(f'{gate}; test "$PMIX_RANK" = 0', **PMIX))
    server = until(lambda: next((p for p in processes.pids() if processes.title(p).endswith("] pmix")), None))
    assert os.stat(f"/proc/{server}").st_uid == ALICE
    assert cgroups.of_process(server) == f"/crane/{step.cgroup}/user/pmix"
    gate.open()
    assert step.finish() == ("Completed", 0)


@pytest.mark.native
def test_the_pmix_server_starts_from_a_venv_that_only_root_can_reach(node):
    (private := node.scratch / "private").mkdir(0o700)
    (private / "venv").symlink_to(sys.prefix)
    body, header = "from csupervisor.cli import main\nmain()", f"#!{private}/venv/bin/python\n"
    node.craned.program = node.script(private / "csupervisor", body, header=header, mode=0o700)
    node.craned.env["CSUPERVISOR_WARM"] = "0"
    job = node.job().start()
    assert job.run(job.crun('test "$PMIX_RANK" = 0', **PMIX)) == ("Completed", 0)


@pytest.mark.native
def test_open_mpi_makes_one_world(node, job):
    frame = job.crun(str(install(node, "openmpi")), tasks=2, env={"HOME": HOME}, **PMIX)
    assert job.run(frame) == ("Completed", 0)
    assert (printed(node.crun(frame)), node.crun(frame).stderr) == (expected([0, 0]), b"")


@pytest.mark.native
def test_the_variable_makes_an_mpi_step_of_a_crun_and_not_of_its_batch_script(node, job):
    env = {"CRANE_MPI_TYPE": "pmix"}
    assert job.run(job.batch('test -z "$PMI_FD"', env=env)) == ("Completed", 0)
    frame = job.crun(str(install(node, "mpich")), tasks=3, env=env)
    assert job.run(frame) == ("Completed", 0)
    assert printed(node.crun(frame)) == expected([0] * 3)


@pytest.mark.native
def test_a_site_with_a_fallback_has_no_mpi_of_ours(node):
    node.craned.env["CSUPERVISOR_FALLBACK"] = "/bin/false"
    job = node.job().start()
    assert job.run(job.crun('test -z "$PMI_FD"', env={"CRANE_MPI_TYPE": "pmix"})) == ("Completed", 0)


@pytest.mark.native
@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"meta": {"mpi": "pmi2"}}, "--mpi"),
        ({**PMIX, "task_node_list": [0, 5]}, "node list"),
        ({**PMIX, "task_node_list": [0]}, "node list"),
    ],
)
def test_a_step_that_makes_no_sense_is_refused(node, job, spec, words):
    frame = job.crun(f"{PROBE} task", tasks=2, **spec)
    assert job.run(frame) == ("Failed", 331)
    assert words in ours(node.crun(frame).stderr.decode())[0] and node.seen.names == []


@pytest.mark.native
def test_a_node_whose_craned_cannot_be_reached_is_named(node, job):
    CONFIG.write_text(CONFIG.read_text() + "Nodes: [{name: node2, NodeAddr: 127.0.0.2}]\n")
    spread = {"nodelist": ["node1", "node2"], "task_node_list": [0, 1], "env": {"CRANE_PMIX_TIMEOUT": "1"}}
    step = job.launch(job.crun(f"{PROBE} task", **PMIX, **spread))
    assert step.finish() == ("Failed", 331)
    assert "craned on node2: 127.0.0.2:10010" in step.reports[-1].reason and node.seen.names == []


@pytest.mark.native
def test_what_a_rank_leaves_in_the_directory_is_removed_as_its_user(node, job):
    precious = Path(node.script("kept/file", "root's"))
    frame = job.crun(f'echo $PMIX_SERVER_TMPDIR; ln -s {precious.parent} "$PMIX_SERVER_TMPDIR/link"', **PMIX)
    assert job.run(frame) == ("Completed", 0)
    (directory,) = printed(node.crun(frame))
    assert directory.startswith("/dev/shm/") and not os.path.exists(directory.strip())
    assert precious.exists()


@pytest.mark.native
def test_mpirun_in_a_batch_script_takes_its_ranks_from_slurms_names(node):
    program = install(node, "openmpi")
    job = node.job(init={"enable_slurm_compatible_env": True}).start()
    frame = job.batch(f"mpirun.openmpi --bind-to none --mca btl self,vader {program}", stdout="out")
    frame.env.update(SLURM_JOBID="42", SLURM_JOB_ID="42", SLURM_NODELIST="node1", SLURM_NODEID="0")
    frame.env.update(CRANE_NTASKS="3", CRANE_JOB_NUM_NODES="1")
    assert job.run(frame) == ("Completed", 0), Path(HOME, "out").read_text()
    assert sorted(Path(HOME, "out").read_text().splitlines(keepends=True)) == expected([0, 0, 0])


@pytest.mark.native
@pytest.mark.parametrize("tasks", [1, 2])
def test_open_mpi_runs_under_a_plain_crun_with_slurms_names(node, tasks):
    job = node.job(init={"enable_slurm_compatible_env": True}).start()
    env = {"HOME": HOME, "PATH": "/usr/bin", "OMPI_MCA_btl": "self"}
    frame = job.crun(f"{install(node, 'openmpi')} an-argument", tasks=tasks, env=env)
    frame.env.update(SLURM_JOBID="42", SLURM_JOB_ID="42", SLURM_NODELIST="node1", SLURM_NODEID="0")
    frame.env.update(CRANE_NTASKS=str(tasks), CRANE_JOB_NUM_NODES="1")
    assert job.run(frame) == ("Completed", 0), node.crun(frame).stderr.decode()
    assert printed(node.crun(frame)) == expected([0]) * tasks
    assert len(ours(node.crun(frame).stderr.decode())) == tasks - 1


@pytest.mark.native
def test_two_pinned_ranks_know_that_they_share_a_socket(node, job):
    topology = "/sys/devices/system/cpu/cpu{}/topology/physical_package_id"
    cpus = sorted(os.sched_getaffinity(0))[:2]
    if len(cpus) < 2 or len({Path(topology.format(cpu)).read_text() for cpu in cpus}) > 1:
        pytest.skip("needs two CPUs on one socket")
    shares = {task: resources([cpu], memory=0) for task, cpu in enumerate(cpus)}
    frame = job.crun(
        f"{install(node, 'openmpi')} socket", tasks=2, task_res_map=shares, env={"HOME": HOME}, **PMIX
    )
    assert job.run(frame) == ("Completed", 0)
    assert printed(node.crun(frame)) == expected([0, 0])
