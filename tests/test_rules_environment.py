"""What tasks and hooks are told."""

import pytest

from cgroup import Limits, Usage
from csupervisor.rules.environment import epilog_facts, node_hook_env, task_hook_env
from csupervisor.rules.hooks import Hook
from csupervisor.rules.report import JobEnd
from csupervisor.rules.spec import JobSpec, StepSpec, User
from csupervisor.rules.step_variables import rank_env, with_step_env

ROOT = User("root", 0, 0, (), "/root")
JOB = JobSpec(42, "relax", User("mei", 1000, 100, ()), "/w", {"CRANE_JOB_ID": "42"}, cgroup="/cg/job_42")
SLURM_JOB = JOB._replace(slurm_names=True)


def step_env(job, step_id, submitted, time_limit, tasks, total, by_crun=False):
    step = StepSpec(job, step_id, "", (), "/", submitted, tasks)
    return with_step_env(step, time_limit, ["cn1"] * total, "cn1", by_crun=by_crun).env


def test_a_node_hook_gets_the_job_its_owner_and_no_path():
    assert node_hook_env(JOB, Hook.PROLOG, ROOT) == {
        "HOME": "/root",
        "USER": "root",
        "CRANE_JOB_ID": "42",
        "CRANE_SCRIPT_CONTEXT": "Prolog",
        "CRANE_JOB_USER": "mei",
        "CRANE_JOB_UID": "1000",
        "CRANE_JOB_GID": "100",
        "CRANE_JOB_WORK_DIR": "/w",
        "CRANE_JOB_CGROUP": "/cg/job_42",
    }


def test_a_controller_hook_is_told_of_no_cgroup():
    assert "CRANE_JOB_CGROUP" not in node_hook_env(JOB, Hook.CTLD_EPILOG, ROOT)


def test_a_submitter_cannot_supply_what_a_task_hook_is_told():
    submitted = dict.fromkeys(["PATH", "CRANE_JOB_UID", "CRANE_JOB_CGROUP", "CRANE_TASK_EXIT_CODE"], "mine")
    env = task_hook_env(JOB._replace(cgroup=None), Hook.USER_TASK_PROLOG, submitted)
    assert [name for name, value in env.items() if value == "mine"] == ["PATH"]
    assert env["CRANE_SCRIPT_CONTEXT"] == "TaskProlog"


def test_a_task_epilog_is_told_an_exit_code_of_zero_too():
    assert task_hook_env(JOB, Hook.TASK_EPILOG, {}, 0)["CRANE_TASK_EXIT_CODE"] == "0"


@pytest.mark.parametrize(
    ("hook", "context"),
    [
        (Hook.PROLOG, "prolog_slurmd"),
        (Hook.EPILOG, "epilog_slurmd"),
        (Hook.CTLD_PROLOG, "prolog_slurmctld"),
        (Hook.CTLD_EPILOG, "epilog_slurmctld"),
        (Hook.TASK_PROLOG, "prolog_task"),
        (Hook.USER_TASK_EPILOG, "epilog_task"),
    ],
)
def test_slurms_names_have_slurms_values_and_never_include_slurm_uid(hook, context):
    env = task_hook_env(SLURM_JOB, hook, {}) if "task" in context else node_hook_env(SLURM_JOB, hook, ROOT)
    slurm = {name: value for name, value in env.items() if name.startswith("SLURM")}
    assert slurm == {"SLURM_JOB_USER": "mei", "SLURM_JOB_UID": "1000", "SLURM_SCRIPT_CONTEXT": context}


def test_an_epilog_is_told_only_what_is_known():
    assert epilog_facts(False, None, JobEnd()) == {"CRANE_PROLOG_RAN": "0", "CRANE_JOB_STATE": "Unknown"}
    assert epilog_facts(True, False, JobEnd("Completed", 0, "", 0.4, Usage(0.0, 4096))) == {
        "CRANE_JOB_STATE": "Completed",
        "CRANE_JOB_ELAPSED": "0",
        "CRANE_PROLOG_RAN": "1",
        "CRANE_NODE_REBOOTED": "0",
        "CRANE_JOB_EXIT_CODE": "0",
        "CRANE_JOB_CPU_SECONDS": "0.000",
        "CRANE_JOB_MAX_MEMORY": "4096",
    }


def test_a_step_does_not_inherit_the_ids_of_the_script_that_began_it():
    env = step_env(JOB, 2, {"A": "1", "CRANE_JOB_ID": "7", "CRANE_STEP_ID": "1"}, 360061, {0: Limits()}, 1)
    assert env.items() >= {"A": "1", "CRANE_JOB_ID": "42", "CRANE_STEP_ID": "2"}.items()
    assert (env["CRANE_TIMELIMIT"], [name for name in env if "SLURM" in name]) == ("100:01:01", [])


def test_slurms_local_id_counts_from_this_nodes_first_task():
    step = StepSpec(SLURM_JOB, 1, "", ("true",), "/w", {}, dict.fromkeys([5, 4], Limits()))
    env = step_env(SLURM_JOB, 1, {}, None, step.tasks, 8) | rank_env(step, 5)
    names = ["CRANE_PROCID", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_GTIDS", "SLURM_STEP_NUM_TASKS"]
    assert [env[name] for name in names] == ["5", "5", "1", "4,5", "8"]


@pytest.mark.parametrize(("cpus", "told"), [(4, "4"), (0.5, "1"), (0, "2")])
def test_a_crun_step_has_slurms_names_for_its_own_id_and_shape(cpus, told):
    job = SLURM_JOB._replace(env={"CRANE_NTASKS": "8", "CRANE_CPUS_PER_TASK": "2.00"})
    env = step_env(job, 3, {"SLURM_STEP_ID": "2"}, None, {0: Limits(cpus)}, 2, by_crun=True)
    names = ["SLURM_STEP_ID", "SLURM_STEPID", "SLURM_NTASKS", "SLURM_CPUS_PER_TASK"]
    assert [env[name] for name in names] == ["3", "3", "2", told]


def test_a_foreign_launchers_pmix_variables_pass_through():
    assert step_env(JOB, 1, {"PMIX_RANK": "3"}, None, {0: Limits()}, 1)["PMIX_RANK"] == "3"
