"""How a hook's script ends: verdicts, timeouts, daemons, floods, and its own `#CHOOK` rules."""

import psutil
import pytest

from .harness import until


@pytest.mark.parametrize(
    ("content", "mode", "verdict"),
    [
        ("#!/bin/sh\nexit 143", 0o755, "exited 143"),
        ("#!/bin/sh\nkill -TERM $$", 0o755, "killed by SIGTERM"),
        ("#!/bin/sh\n#CHOOK --timeout 0.1\nsleep 200", 0o755, "timed out after 0.1 s"),
        (None, None, "not started: cannot execute"),
        ("#!/bin/sh\n", 0o644, "Permission denied"),
        ("#!/no/such/shell\n", 0o755, "not started"),
    ],
)
def test_each_way_of_failing_has_its_own_verdict(site, content, mode, verdict):
    if content:
        site.write("hook", content, mode)
    site.configure(Prolog="hook")
    done = site.run("note task")
    assert (done.status, site.notes) == (125, [])
    assert done.said("Prolog", site.directory / "hook", verdict, "node drained")
    assert verdict in site.node()["reason"]


def test_a_prolog_that_ignores_its_timeout_is_killed_with_its_descendants(each_site):
    each_site.hooks(
        Prolog="trap '' TERM; (linger orphan &); set -m; linger child & linger hook", Epilog="note epilog"
    )
    each_site.configure(PrologTimeout=1)
    done = each_site.run("note task")
    assert (done.status, each_site.notes) == (125, ["epilog"])
    assert [each_site.process(name).alive for name in ("orphan", "child", "hook")] == [False] * 3


@pytest.mark.parametrize("waiting", ["sleep 200 & wait", "kill -STOP $$"])
def test_a_timeout_is_a_failure_even_if_the_script_cleans_up_and_exits_0(site, waiting):
    site.hooks(TaskProlog=f"trap 'note cleaned; exit 0' TERM; {waiting}")
    site.configure(PrologTimeout=1)
    done = site.run("note task")
    assert (done.status, site.notes) == (125, ["cleaned"])
    assert done.said("timed out after 1 s")


@pytest.mark.parametrize(
    ("settings", "prolog", "epilog"),
    [
        ({"PrologTimeout": 0.1, "EpilogTimeout": 0}, "timed out after 0.1 s", "ok"),
        ({"PrologTimeout": 0, "EpilogTimeout": 0.1, "PrologEpilogTimeout": 0}, "ok", "timed out after 0.1 s"),
        ({"PrologTimeout": 0.1, "EpilogTimeout": 0.1, "PrologEpilogTimeout": 60}, "ok", "ok"),
        ({"PrologTimeout": 60, "PrologEpilogTimeout": 0.1}, "timed out after 0.1 s", "timed out after 0.1 s"),
    ],
)
def test_which_timeout_holds(site, settings, prolog, epilog):
    site.configure(**settings)
    slow = site.script("sleep 0.5")
    site.run("true", "--task-prolog", slow, "--task-epilog", slow)
    assert [hook["verdict"] for hook in site.show()["hooks"]] == [prolog, epilog]


def test_each_script_of_a_list_has_the_whole_timeout_and_an_epilog_list_goes_on(site):
    site.script("note b; sleep 200", "d/b")
    site.script("note a", "d/a")
    site.configure(Epilog="d/*", EpilogTimeout=3)
    assert site.run().status == 0
    assert [hook["verdict"] for hook in site.show()["hooks"]] == ["timed out after 3 s", "ok"]


def test_a_timeout_spares_the_daemon_of_an_earlier_script(each_site):
    each_site.script("linger daemon & seen daemon", "d/b")
    each_site.script("#CHOOK --timeout 0.2\nsleep 200", "d/a")
    each_site.configure(Prolog="d/*")
    assert each_site.run().status == 125
    assert each_site.survivors() == ["daemon"]


@pytest.mark.parametrize("hook", ["Prolog", "Epilog"])
def test_a_hook_is_over_when_it_exits_and_its_daemon_may_go_on_writing(each_site, hook):
    daemon = "mark daemon; await gate; head -c 1000000 /dev/zero && echo error >&2 && note wrote"
    each_site.hooks(**{hook: f"({daemon}) & seen daemon"})
    assert each_site.run().status == 0
    assert each_site.survivors() == ["daemon"]
    each_site.open_gate("gate")
    each_site.wait_for_note("wrote")


def test_a_hook_that_closes_its_output_is_still_waited_for(site):
    site.hooks(Prolog="exec >&- 2>&-; sleep 0.2; note prolog; exit 3")
    assert site.run().said("exited 3")
    assert site.notes == ["prolog"]


def test_a_task_prologs_daemon_serves_the_task_and_its_epilog_and_ends_with_them(each_site):
    check = "kill -0 $HELPER && note alive"
    each_site.hooks(TaskProlog="linger helper & seen helper; echo export HELPER=$!", TaskEpilog=check)
    assert each_site.run(check).status == 0
    assert (each_site.notes, each_site.survivors()) == (["alive", "alive"], [])


def test_a_flood_of_output_takes_bounded_memory_and_disk(site):
    flood = "yes print x | head -c 300000000; yes | head -c 100000000 >&2; note flooded; await gate; exit 1"
    site.hooks(TaskProlog=flood)
    job = site.start_job()
    site.wait_for_note("flooded")
    assert psutil.Process(job.pid).memory_info().rss < 80 << 20
    site.open_gate("gate")
    assert len(job.wait().stderr) < 10000
    assert sum(path.stat().st_size for path in site.state.rglob("*")) < 100000


def test_endless_output_does_not_put_off_the_timeout(site):
    site.hooks(Prolog="yes & yes >&2")
    site.configure(PrologTimeout=0.3)
    assert site.run().said("timed out")


def test_no_exit_status_is_lost_among_many_that_end_together(each_site):
    each_site.configure(TaskEpilog=each_site.write("three", "#!/bin/sh\n(true &); exit 3\n", 0o755))
    done = each_site.call("run", "-n", 200, "--", "true")
    assert sum("exited 3" in line for line in done.messages) == len(done.messages) == 200


def test_a_running_task_holds_up_no_other_tasks_hooks(site):
    site.hooks(TaskProlog="true", TaskEpilog="note epilog")
    job = site.start_job("((CRANE_PROCID % 2)) || await gate", "-n", 20)
    site.wait_for_note("epilog", times=10)
    until(lambda: [hook["verdict"] for hook in site.show()["hooks"]] == ["ok"] * 30)
    site.open_gate("gate")
    assert job.wait().status == 0


def test_a_wide_step_fits_a_small_descriptor_limit(site):
    site.wrapper = ["prlimit", "--nofile=64"]
    site.hooks(TaskProlog="sleep 0.05", TaskEpilog="note epilog")
    done = site.call("run", "-n", 50, "--", "true")
    assert (done.status, done.messages, len(site.notes)) == (0, [], 50)


@pytest.mark.parametrize(
    ("hook", "rule", "status", "state", "ran"),
    [
        ("Prolog", "warn", 0, "IDLE", ["next", "task"]),
        ("Prolog", "fail", 125, "IDLE", []),
        ("CranectldProlog", "drain", 125, "DRAIN", []),
        ("TaskProlog", "warn", 0, "IDLE", ["next", "task"]),
        ("TaskProlog", "drain", 125, "DRAIN", []),
        ("TaskEpilog", "fail", 125, "IDLE", ["task", "next"]),
        ("TaskEpilog", "drain", 0, "DRAIN", ["task", "next"]),
        ("CrunEpilog", "fail", 125, "IDLE", ["task", "next"]),
        ("Epilog", "warn", 0, "IDLE", ["task", "next"]),
        ("Epilog", "fail", 125, "IDLE", ["task", "next"]),
    ],
)
def test_a_script_can_say_what_its_failure_does(site, hook, rule, status, state, ran):
    site.script(f"#CHOOK --on-failure {rule}\nexit 1", "d/b")
    site.script("note next", "d/a")
    site.configure(**{hook: "d/*"})
    done = site.run("note task")
    assert (done.status, site.node()["state"], site.notes) == (status, state, ran)
    assert done.said(hook, "d/b", "exited 1")


def test_a_sites_script_can_lengthen_its_timeout(site):
    site.hooks(Prolog="#CHOOK --timeout 60\nsleep 0.4")
    site.configure(PrologEpilogTimeout=0.1)
    assert site.run().status == 0


@pytest.mark.parametrize("flag", ["--prolog", "--task-prolog", "--task-epilog", "--epilog"])
@pytest.mark.parametrize("asked", [0, 600])
def test_a_users_script_can_neither_lengthen_its_timeout_nor_drain(site, flag, asked):
    site.configure(PrologEpilogTimeout=0.1)
    done = site.run("true", flag, site.script(f"#CHOOK --timeout {asked} --on-failure drain\nsleep 200"))
    assert done.said("timed out after 0.1 s")
    assert site.node()["state"] == "IDLE"


def test_a_users_script_can_shorten_its_timeout(site):
    done = site.run("true", "--task-prolog", site.script("#CHOOK --timeout 0.1\nsleep 200"))
    assert done.said("timed out after 0.1 s")


def test_a_faulty_rule_is_reported_and_the_guides_rule_stands(site):
    site.hooks(Prolog="#CHOOK --on-failure ignore\nexit 1")
    assert site.run().said("Prolog.sh:2", "ignore")
    assert site.node()["state"] == "DRAIN"


def test_a_hooks_output_cannot_steer_the_terminal(site):
    site.hooks(Prolog=r"printf '\e[2J\rbad\a\xff\n' >&2; exit 1")
    for text in (site.run("true", "-v").stderr, site.call("node").stdout, site.call("show").stdout):
        assert "bad" in text
        assert text.replace("\n", "").isprintable()
