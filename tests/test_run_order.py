"""Which hooks run, in what order, and what the failure of each does."""

import pytest

from .harness import NO_CGROUPS

ORDER = [
    "CrunProlog",
    "CranectldProlog",
    "Prolog",
    "TaskProlog",
    "--task-prolog",
    "task",
    "--task-epilog",
    "TaskEpilog",
    "CrunEpilog",
    "Epilog",
    "CranectldEpilog",
]


def run_all_ten(site, failing=None):
    def body(name):
        return f"note {name}" + ("; echo no disk >&2; exit 3" if name == failing else "")

    site.hooks(**{name: body(name) for name in ORDER if name[0].isupper()})
    flags = [f"{name}={site.script(body(name), f'{name}.sh')}" for name in ORDER if name[0] == "-"]
    return site.run(body("task"), *flags)


def all_but(*names):
    return [name for name in ORDER if name not in names]


def test_all_ten_hooks_run_in_order_and_quietly(each_site):
    done = run_all_ten(each_site)
    assert (done.status, done.stdout, done.messages) == (0, "", [])
    assert each_site.notes == ORDER


def test_one_line_says_that_there_are_no_cgroups(tree_site):
    (line,) = tree_site.run("true", "-n", 2).stderr.splitlines()
    assert NO_CGROUPS in line


@pytest.mark.parametrize(
    ("hook", "ran", "status", "effect"),
    [
        ("CrunProlog", ["CrunProlog"], 125, "step failed"),
        ("CranectldProlog", ORDER[:2] + ORDER[-3:], 125, "job failed"),
        ("Prolog", ORDER[:3] + ORDER[-3:], 125, "job failed, node drained"),
        ("TaskProlog", all_but("--task-prolog", "task"), 125, "task failed"),
        ("--task-prolog", all_but("task"), 125, "task failed"),
        ("--task-epilog", ORDER, 0, "only logged"),
        ("TaskEpilog", ORDER, 0, "only logged"),
        ("CrunEpilog", ORDER, 0, "only logged"),
        ("Epilog", ORDER, 0, "node drained"),
        ("CranectldEpilog", ORDER, 0, "only logged"),
    ],
)
def test_a_failed_hook_has_the_effect_that_the_guide_gives_it(site, hook, ran, status, effect):
    done = run_all_ten(site, failing=hook)
    assert (site.notes, done.status) == (ran, status)
    assert done.said(f"{hook} {site.directory}/{hook}.sh", "exited 3", effect)
    assert done.said("no disk")
    assert site.node()["state"] == ("DRAIN" if "drained" in effect else "IDLE")


def test_a_failed_task_keeps_its_status_and_every_epilog_runs(site):
    assert run_all_ten(site, failing="task").status == 3
    assert site.notes == ORDER


def test_crun_flags_replace_the_configured_hooks_and_are_taken_from_the_callers_directory(site):
    site.hooks(CrunProlog="note configured", CrunEpilog="note configured")
    flags = ["--prolog", "--task-prolog", "--task-epilog", "--epilog"]
    for flag in flags:
        site.script(f"note {flag}", f"here/{flag[2:]}")
    done = site.run("true", "-D", "/", *(f"{flag}={flag[2:]}" for flag in flags), cwd=site.directory / "here")
    assert (done.status, site.notes) == (0, flags)


def test_a_list_runs_in_reverse_order_whatever_the_written_order(site):
    for name in ["10-x", "9-x", "A", "Z", "a", "z", ".hidden"]:
        site.script(f"note {name}", f"prolog.d/{name}")
    site.script("note first", "q.sh")
    site.configure(Prolog="prolog.d/*, q.sh")
    assert site.run(cwd="/").status == 0
    assert site.notes == ["first", "z", "a", "Z", "A", "9-x", "10-x"]


@pytest.mark.parametrize("hook", ["CrunProlog", "CranectldProlog", "Prolog", "TaskProlog"])
def test_a_prolog_list_stops_at_its_first_failure(site, hook):
    site.script("note b; exit 1", "d/b")
    site.script("note a", "d/a")
    site.configure(**{hook: "d/*"})
    assert site.run("note task").status == 125
    assert site.notes == ["b"]


def test_an_epilog_list_runs_to_its_end_and_names_its_first_failure_first(site):
    for name, status in [("c", 1), ("b", 2), ("a", 0)]:
        site.script(f"note {name}; exit {status}", f"d/{name}")
    site.configure(Epilog="d/*")
    assert site.run().status == 0
    assert site.notes == ["c", "b", "a"]
    assert site.node()["reason"].startswith(f"Epilog {site.directory}/d/c ")


def test_task_hooks_run_once_per_task_and_side_by_side(each_site):
    meet = "mark {0}$CRANE_PROCID; for n in 0 1 2; do seen {0}$n; done; note {0} $CRANE_PROCID"
    each_site.hooks(Prolog="note node", TaskProlog=meet.format("before"), TaskEpilog=meet.format("after"))
    assert each_site.run("true", "-n", 3).status == 0
    assert sorted(each_site.notes) == [f"{w} {n}" for w in ("after", "before") for n in range(3)] + ["node"]


def test_a_failed_task_prolog_fails_only_its_own_task(site):
    site.hooks(TaskProlog="[ $CRANE_PROCID != 1 ]", TaskEpilog="note epilog $CRANE_PROCID")
    assert site.run("note task $CRANE_PROCID", "-n", 3).status == 125
    assert sorted(site.notes) == ["epilog 0", "epilog 1", "epilog 2", "task 0", "task 2"]


def test_the_job_ends_only_after_its_epilog_even_at_the_time_limit(site):
    site.hooks(Epilog="note epilog; await gate; note finished")
    job = site.start_job("linger task", "-t", "0:0:1")
    site.wait_for_note("epilog")
    assert site.node()["state"] == "ALLOC"
    site.open_gate("gate")
    done = job.wait()
    assert (done.status, site.notes) == (124, ["epilog", "finished"])
    assert done.said("time limit")
