"""Where config and state come from, job ids, and the refusal of bad input before any hook runs."""

import os
import random

import pytest


@pytest.mark.parametrize(
    "words",
    [
        "",
        "--",
        "--frobnicate -- true",
        "--task-pro x -- true",
        "-n 0 -- true",
        "-n 65537 -- true",
        "-n two -- true",
        "-c 0 -- true",
        "-c nan -- true",
        "--mem 1X -- true",
        "--mem -1 -- true",
        "-t soon -- true",
        "-t 0:0:0 -- true",
        "--job-id 4294967296 -- true",
        "-o %999j -- true",
    ],
)
def test_bad_usage_is_status_2(site, words):
    site.hooks(CrunProlog="note hook")
    done = site.call("run", *words.split())
    assert (done.status, done.stdout, site.notes) == (2, "", [])
    assert done.said("--help")


@pytest.mark.parametrize(
    ("lines", "named"),
    [
        ("  Prolog: a: b", "config.yaml:3"),
        ("  PrologTimeout: -1", "PrologTimeout"),
        ("  EpilogTimeout: soon", "EpilogTimeout"),
        ("  PrologFlags: Alloc", "Alloc"),
        ("  PrologFlags: RunInJob, Serial", "Serial"),
    ],
)
@pytest.mark.parametrize("command", ["run", "alloc"])
def test_a_bad_config_is_status_125(site, command, lines, named):
    site.write("config.yaml", f"JobLifecycleHook:\n  CranectldProlog: {site.script('note hook')}\n{lines}\n")
    done = site.run("note task", command=command)
    assert (done.status, site.notes) == (125, [])
    assert done.said(named)


@pytest.mark.parametrize("flag", ["--user", "--config", "--cgroup-root"])
def test_a_name_that_does_not_exist_is_status_125(site, flag):
    site.hooks(CrunProlog="note hook")
    done = site.run("note task", flag, "no-such-thing")
    assert (done.status, site.notes) == (125, [])
    assert done.said("no-such-thing")


@pytest.mark.parametrize("flag", [("--mem", "100M"), ("-c", "1")])
def test_a_limit_that_cannot_be_enforced_is_an_error(tree_site, flag):
    tree_site.hooks(CrunProlog="note hook")
    done = tree_site.run("note task", *flag)
    assert (done.status, tree_site.notes) == (125, [])
    assert done.said(flag[0], "cannot be enforced")


def test_the_flags_beat_the_variables(site):
    site.hooks(Prolog="exit 1")
    other = site.write("other.yaml", f"JobLifecycleHook:\n  Prolog: {site.script('note other')}\n")
    assert site.run("true", "-C", other.name, "--state-dir", "elsewhere").status == 0
    assert site.notes == ["other"]
    assert (site.directory / "elsewhere").is_dir()
    assert not site.state.exists()


@pytest.mark.skipif(os.path.exists("/etc/crane/config.yaml"), reason="this machine has a config")
def test_with_no_config_there_are_no_hooks(site):
    done = site.run("echo task", env={"CSUPERVISOR_CONFIG": None})
    assert (done.status, done.stdout, done.messages) == (0, "task\n", [])


def test_job_ids_count_up_from_far_above_a_clusters(tree_site):
    assert [tree_site.run("echo $CRANE_JOB_ID").stdout for _ in range(2)] == ["4000000001\n", "4000000002\n"]


def test_jobs_that_start_together_get_different_ids(each_site):
    jobs = [each_site.start_job("echo $CRANE_JOB_ID") for _ in range(6)]
    assert len({int(job.wait().stdout) for job in jobs}) == 6


def test_a_given_id_is_refused_while_its_job_lives_and_free_afterwards(each_site):
    job_id = random.randrange(4100000000, 4200000000)  # cgroup names are shared with other test runs
    job = each_site.start_job("mark task; await gate", "--job-id", job_id)
    each_site.process("task")
    refused = each_site.run("note twin", "--job-id", job_id)
    assert refused.status == 125
    assert refused.said(job_id, "taken")
    each_site.open_gate("gate")
    assert job.wait().status == 0
    each_site.run("note $CRANE_JOB_ID", "--job-id", job_id)
    assert each_site.notes == [str(job_id)]
