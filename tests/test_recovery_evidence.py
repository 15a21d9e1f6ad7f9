"""Recovery when the state directory misleads: a lock that is gone, a copy, or one file of several damaged."""

import shutil

import pytest


def remove_locks(site):
    locks = list(site.state.rglob("*.lock"))
    assert locks
    for path in locks:
        path.unlink()
    return site.state


def copy_state(site):
    return shutil.copytree(site.state, site.directory / "copy", ignore=shutil.ignore_patterns("*.sock"))


@pytest.mark.parametrize("mislead", [remove_locks, copy_state])
@pytest.mark.parametrize("command", [["recover"], ["run", "-Jother"]], ids=["recover", "run"])
def test_a_live_job_is_not_taken_for_dead(each_site, mislead, command):
    hooks = ["TaskEpilog", "Epilog"]
    each_site.hooks(**{hook: f"[ $CRANE_JOB_NAME = other ] || note {hook}" for hook in hooks})
    job = each_site.start_job("mark task; await gate; note task")
    each_site.process("task")
    state = mislead(each_site)
    assert each_site.call(*command, "--state-dir", state, *["--", "true"] * ("run" in command)).status == 0
    assert (each_site.notes, each_site.survivors()) == ([], ["task"])
    each_site.open_gate("gate")
    assert (job.wait().status, each_site.notes) == (0, ["task", *hooks])


def killed_job(site):
    site.hooks(TaskEpilog="note task $CRANE_PROCID", Epilog="note Epilog", CranectldEpilog="note last")
    job = site.start_job("linger task$CRANE_PROCID", "-n3")
    for rank in range(3):
        site.process(f"task{rank}")
    job.kill()


@pytest.mark.parametrize("content", ["", "{", "[]", '{"format": 1, "changes": 7}'])
def test_a_damaged_task_file_costs_no_other_epilog(site, content):
    killed_job(site)
    (path,) = site.state.glob("owed/*.task-1-1.json")
    path.write_text(content)
    done = site.call("recover")
    assert sorted(site.notes) == ["Epilog", "last", "task 0", "task 1", "task 2"]
    assert done.said(path)
    assert site.survivors() == []


def test_exports_that_cannot_be_read_cost_no_epilog(site):
    killed_job(site)
    (task,) = site.state.glob("owed/*.task-1-1.json")
    (path := task.with_suffix(".exports")).symlink_to("missing")
    done = site.call("recover")
    assert sorted(site.notes) == ["Epilog", "last", "task 0", "task 1", "task 2"]
    assert (done.status, done.said(path)) == (0, True)


def test_epilogs_are_not_forgotten_when_the_jobs_file_is_moved_away(tree_site):
    site = tree_site  # nothing else names the job's cgroup, which would stay
    killed_job(site)
    (path,) = site.state.glob("owed/*.job.json")
    path.write_text("{")
    assert site.call("recover").said(path)
    path.rename(site.directory / path.name)
    done = site.call("recover")
    assert (done.status, sorted(site.notes)) == (0, ["Epilog", "last", "task 0", "task 1", "task 2"])
    assert site.survivors() == []
