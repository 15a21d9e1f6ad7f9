"""`csupervisor show`, the records behind it, and drain reasons."""

import re
import stat
from datetime import datetime

from csupervisor.admin.output import width
from csupervisor.admin.show import BAR_WIDTH

from .harness import CSUPERVISOR, until

CONTROLS = r"printf '\033]0;title\a\033[2Jback\rover \377 \302\233\n'"
ESCAPED = r"\x1b]0;title\x07\x1b[2Jback\rover \xff \x9b"


def once_shown(site, condition):
    def look():
        done = site.call("show", "--json")
        return done.status == 0 and condition(done.json()) and done.json()

    return until(look, "the record")


def test_json_has_the_result_and_every_hook_in_order(site, has_cgroups):
    site.hooks(Prolog="sleep 0.1; seq 50", TaskEpilog="kill -TERM $$", Epilog="echo busy >&2; exit 2")
    site.run("exit 3", "--job-id", 4100000001, "-J", "relax")
    job = site.show()
    assert [job[key] for key in ("job_id", "name", "status", "exit_code")] == [
        4100000001,
        "relax",
        "Failed",
        3,
    ]
    assert [(hook["hook"], hook["script"], hook["verdict"], hook["effect"]) for hook in job["hooks"]] == [
        ("Prolog", f"{site.directory}/Prolog.sh", "ok", ""),
        ("TaskEpilog", f"{site.directory}/TaskEpilog.sh", "killed by SIGTERM", "only logged"),
        ("Epilog", f"{site.directory}/Epilog.sh", "exited 2", "node drained"),
    ]
    assert job["hooks"][0]["output"] == [str(number) for number in range(41, 51)]
    assert 0.1 <= job["hooks"][0]["seconds"] <= job["seconds"]
    assert [(task["step_id"], task["task_id"], task["verdict"]) for task in job["tasks"]] == [
        (1, 0, "exited 3")
    ]
    assert datetime.fromisoformat(job["started"]).tzinfo
    if has_cgroups:
        assert job["cpu_seconds"] > 0
        assert re.search(r"Failed, exit 3 \(3:0 in cacct\), took .*, CPU \d", site.call("show").stdout)


def test_the_timeline_has_an_aligned_bar_for_each_hook_and_task(site):
    site.hooks(Prolog="sleep 0.2; echo 检查完毕")
    site.configure(TaskEpilog="missing.sh")
    site.run("true", "-n2")
    _, _, heading, *body, _, summary = site.call("show").stdout.splitlines()
    rows = [row for row in body if not row.startswith(" ")]
    assert sorted(row.split()[0] for row in rows) == ["Prolog", "TaskEpilog", "TaskEpilog", "task", "task"]
    bars = [re.search("·*█+·*", row) for row in rows]
    assert {bar.span() for bar in bars} == {
        (heading.index("TIMELINE"), heading.index("TIMELINE") + BAR_WIDTH)
    }
    starts = [bar[0].index("█") for bar in bars]
    assert starts == sorted(starts) and starts[0] < starts[-1]
    assert {row.index("/") for row in rows} == {heading.index("SCRIPT")}
    assert body[1] == "    检查完毕"
    assert "not started; only logged" in body[-2] and "No such file" in body[-1]
    assert summary.startswith("Completed, exit 0, took ")
    assert "检查完毕" in site.call("show", env={"PYTHONIOENCODING": "ascii", "LC_ALL": "POSIX"}).stdout


def test_a_job_that_a_prolog_failed_says_why(site):
    site.hooks(Prolog="#CHOOK --timeout 0.1\nsleep 100")
    site.run()
    shown = site.call("show").stdout
    assert "timed out after 0.1 s; job failed, node drained" in shown
    assert re.search(r"Failed, exit 125 \(0:73 in cacct\).*\nReason: Prolog \S+ failed", shown)
    assert (site.show()["crane_exit_code"], site.show()["tasks"]) == (329, [])


def test_the_last_job_is_the_default_and_the_list_has_them_all(site):
    for job_id, name, status in [
        (4100000009, "first", 1),
        (4100000002, "作业二", 0),
        (4100000005, "last", 4),
    ]:
        site.run(f"exit {status}", "--job-id", job_id, "-J", name)
    assert (site.show()["name"], site.show(4100000002)["name"]) == ("last", "作业二")
    listed = [(job["name"], job["status"], job["exit_code"]) for job in site.show("--list")]
    assert listed == [("first", "Failed", 1), ("作业二", "Completed", 0), ("last", "Failed", 4)]
    heading, *rows = site.call("show", "--list").stdout.splitlines()
    assert width("作业二") == 6
    assert {width(row[:-3]) for row in rows} == {heading.index("CACCT")}
    assert [row.split()[-2:] for row in rows] == [["1", "1:0"], ["0", "0:0"], ["4", "4:0"]]


def test_a_signal_is_given_as_cacct_gives_it(site):
    site.run("kill -KILL $$")
    for job in (site.show(), *site.show("--list")):
        assert [job[key] for key in ("exit_code", "crane_exit_code", "cacct_exit_code")] == [137, 265, "0:9"]


def test_a_reused_id_shows_only_its_last_job(site):
    for name in ["old", "new"]:
        site.run("true", "--job-id", 4100000003, "-J", name)
    job = site.show(4100000003)
    assert (job["name"], len(job["tasks"])) == ("new", 1)


def test_a_job_that_is_not_recorded_is_an_error_and_an_empty_list_is_not(site):
    for words, named in [([], "any job"), (["7", "--json"], "job 7")]:
        done = site.call("show", *words)
        assert (done.status, done.stdout) == (1, "") and done.said("no record", named)
    assert site.show("--list") == []


def test_it_follows_a_job_while_it_runs(site):
    site.hooks(Prolog="await go")
    running = site.start_job("await end")
    job = once_shown(site, lambda job: job["hooks"])
    assert (job["status"], job["exit_code"], job["hooks"][0]["verdict"]) == ("Running", None, "running")
    assert site.show()["hooks"][0]["seconds"] > job["hooks"][0]["seconds"]
    site.open_gate("go")
    job = once_shown(site, lambda job: job["tasks"])
    assert (job["hooks"][0]["verdict"], job["tasks"][0]["verdict"]) == ("ok", "running")
    assert re.search(r"Running, .* so far", site.call("show").stdout)
    site.open_gate("end")
    assert (running.wait().status, site.show()["status"]) == (0, "Completed")


def test_a_job_whose_supervisor_was_killed_is_not_shown_as_running(site):
    running = site.start_job("linger task")
    once_shown(site, lambda job: job["tasks"])
    running.kill()
    try:
        shown = site.call("show").stdout
        assert re.search(r"\?  lost", shown) and "csupervisor recover" in shown and "took" not in shown
        assert site.show()["status"] == "Failed"
    finally:
        site.call("recover")


def test_a_flood_of_output_leaves_a_small_record(site):
    site.hooks(Prolog="yes | head -c 3000000; head -c 3000000 /dev/zero >&2")
    assert site.run().status == 0
    (record,) = (site.state / "jobs").iterdir()
    assert record.stat().st_size < 32768


def test_a_damaged_record_is_named_and_hides_no_other(site):
    site.run("true", "-J", "sound")
    damaged = site.write(f"state/jobs/{1:020}-1-job.json", '{"format": 1, "job_id"', 0o600)
    done = site.call("show", "--list")
    assert done.status == 0 and "sound" in done.stdout and done.said(damaged, "damaged")
    assert site.call("show", 1).status == 1


def test_no_other_user_can_read_a_hooks_output_whatever_the_umask(site):
    site.hooks(Epilog="echo secret >&2; exit 1")
    site.run(umask=0)
    stored = [site.state, *site.state.rglob("*")]
    assert any(path.is_file() and b"secret" in path.read_bytes() for path in stored)
    assert [path for path in stored if stat.S_IMODE(path.stat().st_mode) & 0o077] == []


def test_control_characters_in_names_and_output_stay_text_everywhere(site):
    site.configure(Epilog=site.script(f"{CONTROLS} >&2; exit 1", "epi\x1b[1mlog.sh"))
    ran = site.call("run", "-v", "-J", "a\x1b[31m\nb", "--", "true", "\x1b[5m")
    views = [site.call(*words).stdout for words in (["show"], ["node"], ["show", "--list"])]
    for text in [ran.stderr, *views, site.run().stderr]:
        assert text.replace("\n", "").isprintable()
        assert r"over \xff \x9b" in text or r"a\x1b[31m\nb" in text
    assert site.show()["hooks"][0]["output"] == [ESCAPED]


def test_reasons_name_the_cause_and_the_first_stays_first_after_an_administrators(site):
    site.hooks(
        Prolog="echo early >&2; echo GPU 3 is gone >&2; echo >&2; echo stdout; exit 7",
        Epilog=f"{CSUPERVISOR} node drain --state-dir $site/state --reason fan >/dev/null; exit 1",
    )
    site.run("true", "--job-id", 4100000004)
    assert site.node()["reasons"] == [
        "fan",
        f"Prolog {site.directory}/Prolog.sh failed for job 4100000004: exited 7: GPU 3 is gone",
        f"Epilog {site.directory}/Epilog.sh failed for job 4100000004: exited 1",
    ]
