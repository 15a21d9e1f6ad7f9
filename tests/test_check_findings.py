"""Each finding of `csupervisor check`, with its file, line and fix."""

import os
import subprocess

import pytest

GOOD = "#!/bin/sh\ntrue\n"


def findings(site, **settings):
    site.configure(**settings)
    done = site.call("check", "--json")
    found = done.json()["findings"]
    assert done.status == any(finding["severity"] == "error" for finding in found)
    return found


def only(site, **settings):
    """The one finding: severity, file within the site, line, and its message and fix."""
    (finding,) = findings(site, **settings)
    file = os.path.relpath(finding["file"], site.directory)
    return finding["severity"], file, finding["line"], f"{finding['message']}; {finding['fix']}"


@pytest.mark.parametrize(
    ("content", "severity", "line", "words"),
    [
        ("#!/no/such/bash\n", "error", 1, "'/no/such/bash' is missing"),
        ("#!bash\n", "error", 1, "'bash' is missing"),
        ("#!/usr/bin/env no-such-python\n", "error", 1, "no PATH"),
        ("#!/usr/bin/env sh -e\n", "error", 1, "env -S sh -e"),
        ("#!/bin/sh\r\ntrue\r\n", "error", 1, "CRLF"),
        ("#!/bin/sh\n\ntrue\r\n", "error", 3, "CRLF"),
        (GOOD.encode("utf-8-sig"), "error", 1, "BOM"),
        (GOOD.encode("utf-16"), "error", 1, "UTF-16"),
        ("true\n", "warning", 1, "no #!"),
        ("\n" + GOOD, "warning", 1, "first line"),
        (GOOD + "ccontrol update\n", "warning", 3, "Crane command ccontrol"),
        ("#!/bin/sh\n#CHOOK --timeout soon\n", "error", 2, "'soon' is not a number"),
        ("#!/bin/sh\n#CHOOK --timeout 5\ntrue\n#CHOOK --on-failure warn\n", "warning", 4, "move it up"),
        ("#!/bin/sh\n# chook --timeout 5\n", "warning", 2, "begin it with `#CHOOK `"),
    ],
)
def test_a_fault_in_a_script_is_found_on_its_line(site, content, severity, line, words):
    *place, text = only(site, Prolog=site.write("p.sh", content, 0o755), PrologFlags="RunInJob")
    assert place == [severity, "p.sh", line]
    assert words in text


def test_sound_scripts_programs_and_links_give_no_finding(site):
    for number, first in enumerate(["#! /bin/sh -e", "#!/usr/bin/env sh", "#!/usr/bin/env -S A=1 sh -e"]):
        site.write(f"d/{number}.sh", f"{first}\n# CHOOK rules are not used. 中文\n", 0o755)
    (site.directory / "d/link").symlink_to("0.sh")
    assert findings(site, Prolog="d/*, /bin/true", TaskProlog="d/*") == []


def test_a_task_hook_may_find_its_interpreter_on_the_users_path(site):
    script = site.write("p.sh", "#!/usr/bin/env no-such-python\n", 0o755)
    assert only(site, TaskProlog=script)[:3] == ("warning", "p.sh", 1)


def test_calls_to_crane_are_told_from_mentions(site):
    calls = [
        "n=$(cqueue | wc -l)",
        "if /usr/bin/ccontrol show node; then :; fi",
        "true && timeout 5 cacctmgr show user",
        "LANG=C cinfo",
        'subprocess.run(["ccancel", job])',
    ]
    mentions = ["# cqueue", "true # ; cqueue", "echo use ccontrol", "cat /var/log/crun.log", "echo ${cqueue}"]
    script = site.write("p.sh", "\n".join(["#!/bin/cat", *calls, *mentions, "crunch", "cinfo=1"]), 0o755)
    assert [finding["line"] for finding in findings(site, Epilog=script)] == [2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("none/at-all", "config.yaml:3"),
        ("prolg.sh", "did you mean prolog.sh?"),
        ("prolog.sh --fast", "no arguments"),
        ("~/prolog.sh", "not expanded"),
        ("[pq]rolog.sh", "glob only"),
        ("dangling", "link to gone"),
    ],
)
def test_a_missing_script_is_an_error_with_its_likely_cause(site, entry, words):
    site.write("prolog.sh", GOOD, 0o755)
    (site.directory / "dangling").symlink_to("gone")
    severity, file, _, text = only(site, Prolog=entry)
    assert (severity, file) == ("error", entry)
    assert "missing" in text and words in text


def test_a_directory_or_a_pipe_is_an_error_and_is_not_opened(site):
    os.mkfifo(site.directory / "pipe")
    (site.directory / "prolog.d").mkdir()
    directory, pipe = findings(site, Prolog="pipe, prolog.d")
    assert "a directory" in directory["message"] and "prolog.d/*" in directory["fix"]
    assert "not a regular file" in pipe["message"]


@pytest.mark.parametrize(
    ("hook", "content", "mode", "directory_mode", "words"),
    [
        ("Prolog", GOOD, 0o644, 0o755, "not executable"),
        ("Prolog", "#!/bin/sh\r\n", 0o755, 0o755, "CRLF"),
        ("Prolog", GOOD, 0o757, 0o755, "it is writable by others"),
        ("CranectldEpilog", GOOD, 0o775, 0o755, "writable by others in group"),
        ("Epilog", GOOD, 0o755, 0o777, "my hooks is writable by others"),
        ("TaskProlog", GOOD, 0o700, 0o755, "not every user may read"),
        ("TaskProlog", GOOD, 0o755, 0o700, "not every user may enter"),
    ],
)
def test_a_fix_that_is_a_command_removes_the_finding(site, hook, content, mode, directory_mode, words):
    script = site.write("my hooks/d/p.sh", content, mode)
    script.parent.parent.chmod(directory_mode)
    (finding,) = findings(site, **{hook: script})
    assert finding["file"] == str(script) and words in finding["message"]
    subprocess.run(["sh", "-c", finding["fix"].removeprefix("move the script, or ")], check=True)
    assert findings(site) == []


def test_a_root_script_in_a_sticky_directory_is_to_be_moved(site):
    site.write("tmp/p.sh", GOOD, 0o755).parent.chmod(0o1777)
    assert only(site, Prolog="tmp/p.sh")[3].endswith("writable by others; move the script")


def test_a_writable_directory_between_two_links_is_found(site):
    site.write("real/p.sh", GOOD, 0o755)
    site.write("open/file", "").parent.chmod(0o777)
    (site.directory / "open/hop").symlink_to("../real")
    (site.directory / "hooks").symlink_to("open/hop")
    assert "open is writable by others" in only(site, Prolog="hooks/p.sh")[3]


@pytest.mark.skipif(os.geteuid() != 0, reason="giving a file away needs root")
def test_a_root_script_that_a_user_owns_is_an_error(site):
    os.chown(site.write("p.sh", GOOD, 0o755), 4242, 0)
    assert "writable by uid 4242; chown root" in only(site, Prolog="p.sh")[3]


def test_a_config_that_anyone_can_write_is_an_error(site):
    site.configure(Prolog="/bin/true")
    site.config.chmod(0o666)
    done = site.call("check")
    assert done.status == 1 and f"chmod o-w {site.config}" in done.stdout


def test_backups_that_a_glob_picks_up_are_named(site):
    backups = {"a.sh~", "a.sh.bak", "a.sh.bak.20260101", "#a.sh#", "a.sh.rpmnew", "a.sh.dpkg-old"}
    for name in [*backups, "a.sh", "backup.sh", "a.older"]:
        site.write(f"d/{name}", GOOD, 0o755)
    found = findings(site, Prolog="d/*")
    assert {os.path.basename(finding["file"]) for finding in found} == backups
    assert all(finding["severity"] == "warning" and "backup" in finding["message"] for finding in found)


@pytest.mark.parametrize(
    ("settings", "severity", "words"),
    [
        ({"Prolog": "none/*"}, "warning", "'none/*' matches nothing"),
        ({"Prolog": "9-x, 10-x"}, "warning", "9-x runs before 10-x"),
        ({"Prolog": "x9, x10"}, "warning", "x9 runs before x10"),
        ({"Prolog": "9-x, 9-*"}, "warning", "runs 2 times"),
        ({"Prlog": "9-x"}, "error", "did you mean Prolog?"),
        ({"PrologFlags": "Seriel"}, "error", "did you mean Serial?"),
        (
            {"CraneCtldProlog": "9-x"},
            "warning",
            "ignore the spelling 'CraneCtldProlog'; write CranectldProlog",
        ),
        ({"CrunProlog": "9-x"}, "warning", "full path"),
        ({"PrologTimeout": 5, "PrologEpilogTimeout": 9}, "warning", "overridden by PrologEpilogTimeout"),
        ({"PrologTimeout": 0.5}, "warning", "fraction"),
        ({"EpilogTimeout": 0, "Epilog": "9-x"}, "warning", "craned kills Epilog at once"),
        ({"PrologFlags": "Contain"}, "warning", "Contain without RunInJob"),
        ({"PrologFlags": "ForceRequeueOnFail"}, "warning", "no effect"),
    ],
)
def test_a_fault_in_the_config_is_found_on_its_line(site, settings, severity, words):
    for name in ["9-x", "10-x", "x9", "x10"]:
        site.write(name, GOOD, 0o755)
    *place, text = only(site, **settings)
    assert place == [severity, "config.yaml", 3]
    assert words in text


def test_settings_that_only_resemble_faults_give_no_finding(site):
    for name in ["09-x", "10-x", "10-y"]:
        site.write(f"d/{name}", GOOD, 0o755)
    settings = {"PrologTimeout": 0, "PrologEpilogTimeout": 0, "PrologFlags": "Contain,RunInJob"}
    assert findings(site, Prolog="d/*", **settings) == []


@pytest.mark.parametrize(
    ("hook", "flags", "words"),
    [
        ("Prolog", "", "craned runs Prolog and ignores #CHOOK; run it through csupervisor-prolog"),
        ("CranectldProlog", "RunInJob", "cranectld runs"),
        ("CrunEpilog", "RunInJob", "crun runs"),
        ("Epilog", "RunInJob", "cannot fail its job"),
    ],
)
def test_a_rule_that_a_cluster_would_not_keep_is_a_warning(site, hook, flags, words):
    script = site.write("p.sh", "#!/bin/sh\n#CHOOK --on-failure fail\n", 0o755)
    *place, text = only(site, **{hook: script}, PrologFlags=flags)
    assert place == ["warning", "p.sh", 2]
    assert words in text


def test_drain_is_a_warning_only_in_a_hook_that_runs_as_the_user(site):
    script = site.write("p.sh", "#!/bin/sh\n#CHOOK --on-failure drain\n", 0o755)
    assert findings(site, Prolog=script, PrologFlags="RunInJob") == []
    *place, text = only(site, TaskProlog=script)
    assert place == ["warning", "p.sh", 2]
    assert "any user can make it fail and drain the node" in text
