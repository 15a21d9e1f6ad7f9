"""A task's command, streams and exit status, and the end of all that it started."""

import fcntl
import os

import pytest

from .harness import until


def test_the_command_is_an_argv_and_not_shell_text(site):
    words = ["a b", "$HOME", "*", "", "--", "-n"]
    assert site.call("run", "--", "printf", "[%s]", *words).stdout == "".join(f"[{word}]" for word in words)


def test_the_streams_are_the_callers(site):
    done = site.run("cat; echo error >&2", input="in\0put")
    assert (done.stdout, done.messages) == ("in\0put", ["error"])


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("exit $((CRANE_PROCID == 1 ? 9 : 2))", 9),
        ("kill -SEGV $$", 139),
        ("((CRANE_PROCID)) && kill -TERM $$; exit 255", 255),
        ("((CRANE_PROCID)) && kill -TERM $$; exit 1", 143),
    ],
)
def test_the_exit_status_is_the_highest_tasks(site, body, status):
    assert site.run(f"ulimit -c 0; {body}", "-n3").status == status


@pytest.mark.parametrize(
    ("command", "status"),
    [("no-such-command", 127), ("./absent", 127), ("./data", 126), ("./binary", 126), ("/usr", 126)],
)
def test_a_command_that_cannot_start_has_a_shells_status_and_its_epilogs(site, command, status):
    site.write("data", "true\n")
    site.write("binary", b"\x7fELF\0\0\0", 0o755)
    site.hooks(TaskEpilog="note $CRANE_TASK_EXIT_CODE", Epilog="note $CRANE_JOB_EXIT_CODE")
    done = site.call("run", "--", command)
    assert (done.status, site.notes) == (status, [str(status)] * 2)
    assert len(done.messages) == 1
    assert done.said(command)


def test_a_missing_directory_fails_the_job_and_cannot_drain_the_node(site):
    site.hooks(TaskProlog="#CHOOK --on-failure drain\ntrue")
    done = site.run("note task", "-D", "absent")
    assert (done.status, site.notes, site.node()["state"]) == (125, [], "IDLE")
    assert done.said("absent", "No such file")


def test_patterns_name_a_file_per_task_in_the_tasks_directory(site):
    site.write("work/out-x-1.002", "from an earlier job\n")
    site.hooks(TaskProlog="echo print first")
    flags = ["-n3", "-J", "x", "-D", "work", "-o", "out-%x-%s.%3t", "-e", "err-%j"]
    done = site.run("echo $CRANE_PROCID; echo $CRANE_PROCID >&2", *flags)
    assert (done.stdout, done.messages) == ("", [])
    files = {path.name: path.read_text().split() for path in (site.directory / "work").iterdir()}
    assert sorted(files.pop(f"err-{site.show()['job_id']}")) == ["0", "1", "2"]
    assert files == {f"out-x-1.00{rank}": ["first", str(rank)] for rank in range(3)}


@pytest.mark.parametrize("tasks", [1, 8])
def test_a_file_for_both_streams_and_all_tasks_is_emptied_once_and_loses_nothing(site, tasks):
    both = site.write("both", "stale\n" * 100)
    site.run("echo out; echo err >&2", "-n", tasks, "-o", "both", "-e", "./both")
    assert sorted(both.read_text().split()) == ["err"] * tasks + ["out"] * tasks


@pytest.mark.parametrize(("where", "shown"), [("all", ["0", "1"]), ("none", []), ("0", ["0"]), ("1", ["1"])])
def test_output_can_be_kept_for_all_tasks_none_or_one(site, where, shown):
    assert sorted(site.run("echo $CRANE_PROCID", "-n2", "-o", where).stdout.split()) == shown


def test_dev_stdout_is_the_callers_stdout(site):
    assert site.run("echo hello", "-o", "/dev/stdout").stdout == "hello\n"


def test_an_output_path_cannot_reach_a_descriptor_of_the_supervisor(site):
    done = site.run(r"printf 'junk\0'; exit 3", "-o", "/dev/fd/3")
    assert done.status == 125
    assert done.said("/dev/fd/3")


def test_an_output_file_that_cannot_be_opened_fails_the_task_and_says_so_in_both_places(site):
    done = site.run("note task", "-o", "absent/out", "-e", "err")
    assert (done.status, site.notes) == (125, [])
    assert done.said("absent/out", "No such file")
    assert "absent/out" in (site.directory / "err").read_text()


def test_a_failed_task_prolog_is_explained_in_the_tasks_own_stderr(site):
    site.hooks(TaskProlog="echo no licence >&2; exit 4")
    assert site.run("true", "-e", "err").said("TaskProlog.sh", "exited 4")
    text = (site.directory / "err").read_text()
    assert all(words in text for words in ("TaskProlog.sh", "exited 4", "no licence"))


def test_an_output_file_that_blocks_does_not_put_off_the_time_limit(site):
    os.mkfifo(site.directory / "fifo")
    assert site.run("true", "-o", "fifo", "-t", "0:0:1").status == 124


def test_a_job_goes_on_when_nobody_reads_its_messages(site):
    site.hooks(TaskEpilog="exit 1", Epilog="note epilog")
    read_end, write_end = os.pipe()
    os.close(read_end)
    done = site.run("exec yes", "-v", stdout=write_end, stderr=write_end)
    os.close(write_end)
    assert (done.status, site.notes) == (141, ["epilog"])


def test_a_stalled_reader_of_messages_holds_up_no_epilog_and_loses_no_message(site):
    site.hooks(TaskEpilog="exit 3", Epilog="note epilog")
    read_end, write_end = os.pipe()
    os.write(write_end, bytes(fcntl.fcntl(write_end, fcntl.F_GETPIPE_SZ)))
    job = site.start_job(stderr=write_end)
    os.close(write_end)
    with open(read_end, "rb") as pipe:
        site.wait_for_note("epilog")
        assert b"exited 3" in pipe.read()
    assert job.wait().status == 0


def test_a_job_runs_with_its_standard_streams_closed(site):
    site.hooks(Prolog="echo chatter; note prolog")
    done = site.run("echo chatter; note task", "-v", preexec_fn=lambda: os.closerange(0, 3))
    assert (done.status, site.notes) == (0, ["prolog", "task"])
    assert site.show()["status"] == "Completed"


@pytest.mark.kernel
@pytest.mark.lengthy
def test_what_a_task_leaves_running_is_gone_before_the_epilog(each_site):
    each_site.hooks(
        Epilog='for name in plain hidden; do kill -0 $(cut -d" " -f1 "$site/$name.stat") || note gone; done'
    )
    hidden = each_site.script("linger hidden")
    done = each_site.run(f"linger plain & (env -i setsid {hidden} &); seen plain; seen hidden")
    assert (done.status, each_site.survivors(), each_site.notes) == (0, [], ["gone", "gone"])


def test_an_orphan_that_has_reset_its_resource_limits_still_ends_with_the_job(each_site):
    assert each_site.run("ulimit -S -x hard; (linger orphan &); seen orphan").status == 0
    assert each_site.survivors() == []


@pytest.mark.kernel
@pytest.mark.lengthy
def test_the_end_of_one_task_spares_the_orphans_of_another(each_site):
    each_site.hooks(TaskEpilog="note epilog")
    job = each_site.start_job(
        "(linger orphan$CRANE_PROCID &); seen orphan0; seen orphan1; ((CRANE_PROCID)) || await gate", "-n2"
    )
    until(lambda: not each_site.process("orphan1").alive)
    assert each_site.process("orphan0").alive
    each_site.open_gate("gate")
    assert (job.wait().status, each_site.survivors()) == (0, [])


def test_a_task_that_signals_its_process_group_does_not_hit_the_supervisor_or_a_sibling(site):
    second = "seen first; mark second; kill -KILL 0"
    first = "mark first; seen second; sleep 0.2; note survived"
    site.run(f"if ((CRANE_PROCID)); then {second}; else {first}; fi", "-n2")
    assert site.notes == ["survived"]


def test_verbose_names_each_hook_as_it_starts_and_ends(site):
    site.hooks(Prolog="await gate")
    job = site.start_job("true", "-v")
    until(lambda: "Prolog.sh: started" in job.stderr)
    site.open_gate("gate")
    done = job.wait()
    assert done.said("Prolog.sh: ok")
    assert done.said("task 0: ok")
