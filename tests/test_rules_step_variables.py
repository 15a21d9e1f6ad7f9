"""A step's variables, in Crane's and in Slurm's formats, on nodes with uneven shares."""

import pytest

from cgroup import Limits
from csupervisor.rules.spec import JobSpec, StepSpec, User
from csupervisor.rules.step_variables import host_list, rank_env, with_step_env

# As craned gives them on the second node of `-N2 -n5`, placed as one task and four.
CRANEDS = {
    "CRANE_JOB_NODELIST": "node2;node1",
    "CRANE_JOB_NUM_NODES": "2",
    "CRANE_NODEID": "1",
    "CRANE_NTASKS": "5",
}
CRANEDS |= {"CRANE_NTASKS_PER_NODE": "4", "CRANE_CPUS_ON_NODE": "4.00", "CRANE_CPUS_PER_TASK": "1.00"}
CRANEDS |= {"SLURM_NODELIST": "node[1-2]", "SLURM_NODEID": "1"}
JOB = JobSpec(42, "", User("mei", 1000, 100, ()), "/w", CRANEDS, slurm_names=True)


def told(node_of_rank, rank, *, submitted=(), by_crun=True, job=JOB):
    here = node_of_rank[rank]
    tasks = {number: Limits() for number, node in enumerate(node_of_rank) if node == here}
    step = StepSpec(job, 2, "", (), "/w", dict(submitted), tasks)
    step = with_step_env(step, None, node_of_rank, here, by_crun=by_crun)
    return step.env | rank_env(step, rank)


def test_a_steps_nodes_are_in_the_order_of_their_first_ranks():
    expected = {
        "CRANE_STEP_NODELIST": "node2;node1",
        "SLURM_STEP_NODELIST": "node[2,1]",
        "SLURM_NODELIST": "node[2,1]",
        "SLURM_JOB_NODELIST": "node[1-2]",
        **dict.fromkeys(["CRANE_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"], "4,1"),
        **dict.fromkeys(
            ["CRANE_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"], "5"
        ),
        **dict.fromkeys(["CRANE_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_STEP_NUM_NODES"], "2"),
        **dict.fromkeys(["CRANE_LOCALID", "SLURM_LOCALID", "SLURM_STEP_LOCALID"], "2"),
        "SLURM_NODEID": "0",
        "SLURM_STEP_NODEID": "0",
        "CRANE_NODEID": "1",
        "CRANE_GTIDS": "0,2,3,4",
        "SLURM_NTASKS_PER_NODE": "4",
        "SLURM_STEP_PROCID": "3",
    }
    env = told(["node2", "node1", "node2", "node2", "node2"], 3)
    assert {name: env.get(name) for name in expected} == expected


def test_a_batch_script_has_the_jobs_amounts_and_no_sign_of_srun():
    env = told(["node2"], 0, submitted=told(["node1"], 0), by_crun=False)
    assert [env[f"SLURM_{name}"] for name in ("TASKS_PER_NODE", "NNODES", "NPROCS")] == ["1,4", "2", "5"]
    assert [name for name in env if name.startswith("SLURM_STEP")] == ["SLURM_STEP_NUM_TASKS"]


def test_even_shares_are_written_once():
    assert told(["a", "a", "b", "b", "c", "c", "d"], 0)["SLURM_TASKS_PER_NODE"] == "2(x3),1"


def test_a_list_of_ranks_that_exec_would_refuse_is_left_out():
    assert "CRANE_GTIDS" not in told(["node1"] * 30_000, 0)


@pytest.mark.parametrize(
    ("names", "text"),
    [
        ("cn01", "cn01"),
        ("cn01 cn02 cn03 cn07 login", "cn[01-03,07],login"),
        ("n9 n10 n11", "n[9-11]"),
        ("n09 n10 n011", "n[09-10,011]"),
        ("gpu gpu1 a1.lab a2.lab", "gpu,gpu1,a1.lab,a2.lab"),
    ],
)
def test_host_lists_have_slurms_form(names, text):
    assert host_list(names.split()) == text
