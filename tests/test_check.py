"""The plan that `csupervisor check` shows, and its exit status."""

import os
import re

import pytest

from csupervisor.config.document import DEFAULT_PATH
from csupervisor.config.hooks import HOOK_KEYS


def plan(site, *keys):
    return [tuple(row[key] for key in keys) for row in site.call("check", "--json").json()["hooks"]]


def test_it_lists_every_hook_in_running_order_and_runs_nothing(site):
    site.hooks(**dict.fromkeys(reversed(HOOK_KEYS), "note ran"))
    site.configure(PrologTimeout=5)
    assert plan(site, "hook", "user", "cgroup", "timeout", "effect", "run_by") == [
        ("CrunProlog", "crun's", "outside", 5, "step failed", "crun"),
        ("CranectldProlog", "cranectld's", "outside", 5, "job failed", "cranectld"),
        ("Prolog", "root", "outside", 5, "job failed, node drained", "craned"),
        ("TaskProlog", "job's", "task", 5, "task failed", "csupervisor"),
        ("TaskEpilog", "job's", "task", 60, "only logged", "csupervisor"),
        ("CrunEpilog", "crun's", "outside", 60, "only logged", "crun"),
        ("Epilog", "root", "outside", 60, "node drained", "craned"),
        ("CranectldEpilog", "cranectld's", "outside", 60, "only logged", "cranectld"),
    ]
    assert site.notes == [] and not site.state.exists()


def test_the_order_it_shows_is_the_order_of_a_run(site):
    for name in ["a", "B", "9-x", "10-x"]:
        site.script('note "$0"', f"d/{name}")
    site.configure(Prolog="d/*", TaskEpilog="d/B,d/a", Epilog="d/?")
    site.run()
    assert len(site.notes) == 8 and [script for (script,) in plan(site, "script")] == site.notes


@pytest.mark.parametrize(("flag", "cgroups"), [("Contain", ["job", "outside"]), ("RunInJob", ["job", "job"])])
def test_the_flags_decide_the_cgroup(site, flag, cgroups):
    site.configure(Prolog="/bin/true", Epilog="/bin/true", PrologFlags=flag)
    assert [cgroup for (cgroup,) in plan(site, "cgroup")] == cgroups


def test_the_table_is_aligned_and_shows_a_scripts_own_rules(site):
    site.hooks(Prolog="#CHOOK --timeout 10 --on-failure warn", TaskEpilog="#CHOOK --timeout 0")
    site.configure(PrologFlags="RunInJob", PrologEpilogTimeout=99)
    done = site.call("check", "--strict")
    assert (done.status, done.stderr) == (0, "")
    assert done.stdout.replace(str(site.directory), "").splitlines() == [
        "HOOK        USER   CGROUP  TIMEOUT  ON FAILURE         SCRIPT",
        "Prolog      root   job     10 s     warn: only logged  /Prolog.sh",
        "TaskEpilog  job's  task    none     warn: only logged  /TaskEpilog.sh",
        "",
        "/config.yaml: 2 scripts, 0 errors, 0 warnings",
    ]


@pytest.mark.parametrize(("prolog", "lenient", "strict"), [("/bin/true", 0, 0), ("no/*", 0, 1), ("no", 1, 1)])
def test_errors_fail_it_and_warnings_do_when_strict(site, prolog, lenient, strict):
    site.configure(Prolog=prolog)
    assert site.call("check").status == lenient
    done = site.call("check", "--strict", "--json")
    assert (done.status, done.json()["ok"]) == (strict, not strict)


def test_errors_come_first_and_each_finding_has_its_place_and_fix(site):
    site.configure(PrologFlags="Contain", Epilogue="/a")
    assert re.fullmatch(
        r"error: \S+/config.yaml:4: .+\n    fix: .+\nwarning: \S+/config.yaml:3: .+\n    fix: .+\n"
        r"\S+: 0 scripts, 1 error, 1 warning\n",
        site.call("check").stdout,
    )


@pytest.mark.parametrize(("name", "line"), [("broken.yaml", 2), ("absent.yaml", None), ("", None)])
def test_a_config_that_cannot_be_read_is_a_finding_in_json_too(site, name, line):
    site.write("broken.yaml", "JobLifecycleHook:\n\tProlog: /a\n")
    done = site.call("check", "--json", "-C", site.directory / name)
    (finding,) = done.json()["findings"]
    assert set(finding) == {"severity", "file", "line", "message", "fix"}
    assert (done.status, finding["file"], finding["line"]) == (1, str(site.directory / name), line)


@pytest.mark.skipif(os.path.exists(DEFAULT_PATH), reason="this machine has a config of its own")
def test_an_absent_default_config_is_no_fault_but_is_mentioned(site):
    done = site.call("check", "--strict", env={"CSUPERVISOR_CONFIG": None})
    assert done.status == 0 and f"{DEFAULT_PATH} (absent)" in done.stdout


def test_odd_file_names_stay_text(site):
    site.write(os.fsdecode(b"d/\x1b[2J\n\xff"), b"#!/\x1b\xff\0\n", 0o644)
    site.configure(Prolog="d/*")
    done = site.call("check")
    assert r"d/\x1b[2J\n\xff" in done.stdout
    assert done.stdout.replace("\n", "").isprintable()
    assert len(site.call("check", "--json").json()["findings"]) == 2
