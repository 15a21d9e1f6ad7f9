"""The packages' C program and a fork of the interpreter must give the same process, and the same answers."""

import asyncio
import errno
import os
import pickle
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import pytest

from csupervisor.config import companions
from csupervisor.engine import scripts
from csupervisor.procs import helper, inheritance, native, shortcuts, users
from csupervisor.procs.launch import File, Launch
from csupervisor.procs.reaper import Reaper
from csupervisor.rules.header import MAX_HEADER_BYTES
from csupervisor.rules.hooks import Hook, Script
from csupervisor.rules.outcome import OK, Exited, NotStarted, Signalled, Stage
from csupervisor.rules.settings import Confinement, Rlimit
from csupervisor.rules.spec import Inherited, User

from .harness import until

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")

NOBODY = User("nobody", 65534, 65534, (65534, 7, 100))
WRITE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
# All that a process can tell of itself, but for its pid.
PROBE = r"""
while read -r line; do
  case $line in Umask* | [UG]id* | Groups* | SigBlk* | SigIgn* | Cpus_allowed* | CapEff*) echo "$line" ;; esac
done </proc/$$/status
cat /proc/$$/limits /proc/$$/oom_score_adj /proc/$$/environ /proc/$$/cmdline
ls /proc/$$/fd; readlink /proc/$$/fd/0 /proc/$$/cwd; nice
read -r pid _ _ _ group session _ </proc/$$/stat; echo $((pid == group)) $((pid == session))
echo to stderr >&2
"""


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("native") / "csupervisor"
    sources = (Path(__file__).parents[1] / "package/native").glob("*.c")
    subprocess.run(["gcc", "-O1", "-Wall", "-Wextra", "-Werror", "-o", path, *sources], check=True)
    return path


@pytest.fixture
def place():
    """A directory that every user may write to."""
    with tempfile.TemporaryDirectory() as path:
        os.chmod(path, 0o777)
        yield Path(path)


def in_supervisor(work, program):
    """Returns what the coroutine does in a process with a reaper, and with the C program if one is given."""
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            native._program = program and os.open(program, os.O_RDONLY)
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # none of these three may reach a child
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
            os.dup2(writing, 200)

            async def main():
                return await work(Reaper(1 << 61))

            os.write(writing, pickle.dumps(asyncio.new_event_loop().run_until_complete(main())))
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading, "rb") as answer:
        value = pickle.load(answer)
    os.waitpid(pid, 0)
    return value


def count_forks():
    forks = []
    os.register_at_fork(after_in_parent=lambda: forks.append(1))
    return forks


def both_ways(launch, place, program, *, by_c=True):
    """Returns the outcome and the output of the launch, having seen that they are the same either way."""
    output = File(str(place / "output"), WRITE)
    launch = launch._replace(streams=(None, output, output)) if launch.streams == (None,) * 3 else launch

    async def work(reaper):
        Path(output.path).unlink(missing_ok=True)
        forks = count_forks()
        outcome = await reaper.spawn(launch).ended
        return bool(forks), outcome, Path(output.path).read_bytes() if os.path.exists(output.path) else None

    by_fork = in_supervisor(work, None)
    through_c = in_supervisor(work, program)
    assert (by_fork[0], through_c[0]) == (True, not by_c)
    assert through_c[1:] == by_fork[1:]
    return by_fork[1:]


def with_limits(user, *limits):
    return user._replace(confinement=Confinement(limits=limits))


LIMITS = (Rlimit(resource.RLIMIT_CORE, 512, 1024), Rlimit(resource.RLIMIT_NOFILE, 99, 1 << 40))
PROCESSES = {
    "plain": ({}, b"SigIgn:\t0000000000000000"),
    "variables": ({"env": {"A": "", "B": "x=y\n\udcff", "名": "值"}}, b"B=x=y\n\xff"),
    "directory": ({"cwd": "/usr"}, b"\n/usr\n"),
    "inherited": ({"inherited": Inherited(0o077, LIMITS, (0,), 5)}, b"Umask:\t0077"),
    "mark": ({"mark": (1 << 61) + 7}, b"%d" % ((1 << 61) + 7)),
    "cores": ({"cpu_ids": sorted(os.sched_getaffinity(0))[-1:], "inherited": Inherited(cpus=(0,))}, b"Cpus"),
    "group": ({"session": os.getpgrp()}, b"\n0 0\n"),
    "preamble": ({"preamble": [(1, b"one\0"), (9, b"lost"), (2, b""), (2, b"two")]}, b"one\0two"),
    "descriptors": ({"pass_fds": {4: 2, 5: 1, 9: 1}}, b"2\n4\n5\n9\n"),
    "spare front": (
        {"title": "a title", "oom_score": 7, "ignored_signals": [1, 15], "detached": True},
        b"SigIgn:\t0000000000004001",
    ),
}


@pytest.mark.parametrize("name", PROCESSES)
def test_a_process_is_the_same(place, program, name):
    changes, sign = PROCESSES[name]
    outcome, output = both_ways(Launch(["/bin/sh", "-c", PROBE], **changes), place, program)
    assert outcome == OK and sign in output


@needs_root
@pytest.mark.parametrize("limits", [(), (Rlimit(resource.RLIMIT_NOFILE, 50, 60),)])
def test_a_users_process_is_the_same(place, program, limits):
    launch = Launch(["/bin/sh", "-c", PROBE], user=with_limits(NOBODY, *limits), inherited=inheritance.take())
    outcome, output = both_ways(launch, place, program)
    assert outcome == OK and (place / "output").stat().st_uid == NOBODY.uid
    assert (
        b"Uid:\t65534\t65534\t65534\t65534\nGid:\t65534\t65534\t65534\t65534\nGroups:\t7 100 65534" in output
    )
    assert b"CapEff:\t0000000000000000" in output


FAULTS = {
    "absent": ({"argv": ["/absent"]}, NotStarted(Stage.EXEC, "/absent", errno.ENOENT)),
    "no name": ({"argv": [""], "search": True}, NotStarted(Stage.EXEC, "", errno.ENOENT)),
    "not on the path": ({"argv": ["absent"], "search": True}, NotStarted(Stage.EXEC, "absent", errno.ENOENT)),
    "on the path": ({"argv": ["false"], "search": True, "env": {"PATH": "/absent::/bin"}}, Exited(1)),
    "no program": (
        {"argv": ["passwd"], "search": True, "env": {"PATH": "/etc:/absent"}},
        NotStarted(Stage.EXEC, "passwd", errno.EACCES),
    ),
    "changed": ({"version": (1, 2)}, NotStarted(Stage.EXEC, "/bin/true", errno.ESTALE)),
    "too long": ({"env": {"A": "a" * (1 << 20)}}, NotStarted(Stage.EXEC, "/bin/true", errno.E2BIG)),
    "directory": ({"cwd": "/absent"}, NotStarted(Stage.CHDIR, "/absent", errno.ENOENT)),
    "long directory": ({"cwd": "a" * 5000}, NotStarted(Stage.CHDIR, "a" * 1000, errno.ENAMETOOLONG)),
    "cgroup": ({"join": ["/absent"]}, NotStarted(Stage.CGROUP, "/absent", errno.ENOENT)),
    "cores": ({"cpu_ids": [5000, 70000]}, NotStarted(Stage.AFFINITY, "5000,70000", errno.EINVAL)),
    "input": ({"streams": (File("/absent", 0), None, None)}, NotStarted(Stage.OPEN, "/absent", errno.ENOENT)),
    "signal": ({"argv": ["/bin/sh", "-c", "kill -USR1 $$"]}, Signalled(signal.SIGUSR1)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_failure_is_the_same(place, program, name):
    changes, expected = FAULTS[name]
    assert both_ways(Launch(["/bin/true"])._replace(**changes), place, program)[0] == expected


@needs_root
def test_a_users_paths_are_opened_as_the_user(place, program):
    (secret := place / "secret").mkdir(0o700)
    launch = Launch(["/bin/true"], user=NOBODY, cwd=str(secret))
    assert both_ways(launch, place, program)[0] == NotStarted(Stage.CHDIR, str(secret), errno.EACCES)
    launch = launch._replace(streams=(None, File(f"{secret}/file", WRITE), None))
    assert both_ways(launch, place, program)[0] == NotStarted(Stage.OPEN, f"{secret}/file", errno.EACCES)


@needs_root
def test_a_limit_that_cannot_be_set_is_named(place, program):
    launch = Launch(["/bin/true"], user=with_limits(NOBODY, limit := LIMITS[1]))
    outcome, _ = both_ways(launch, place, program)
    assert (outcome.stage, outcome.subject) == (Stage.LIMIT, str(limit))


@pytest.mark.parametrize(
    "changes",
    [
        {"argv": ["/bin/echo", "a\0b"]},
        {"env": {"A": "a\0LD_PRELOAD=b"}},
        {"env": {"A=B": "c"}},
        {"cwd": "/\0"},
        {"user": NOBODY._replace(uid=(1 << 32) - 1)},
        {"user": NOBODY._replace(uid=1 << 32)},
        {"user": NOBODY._replace(gid=-1)},
    ],
)
def test_what_no_process_can_have_is_refused_by_a_fork(place, program, changes):
    outcome, _ = both_ways(Launch(["/bin/true"])._replace(**changes), place, program, by_c=False)
    assert isinstance(outcome, NotStarted)


@pytest.mark.parametrize("content, expected", [(b'exit "$1"\n\0', Exited(3)), (b"\0\1\2", None)])
def test_only_text_with_no_interpreter_goes_to_the_shell(place, program, content, expected):
    (path := place / "script").write_bytes(content)
    path.chmod(0o755)
    launch = Launch([str(path), "3"], version=(len(content), path.stat().st_mtime_ns))
    assert both_ways(launch, place, program)[0] == (
        expected or NotStarted(Stage.EXEC, str(path), errno.ENOEXEC)
    )


def test_a_child_is_before_its_exec_while_it_opens_a_file(place, program):
    os.mkfifo(fifo := str(place / "fifo"))

    async def work(reaper):
        child = reaper.spawn(Launch(["/bin/cat"], streams=(File(fifo, os.O_RDONLY), None, None)))
        until(lambda: os.getsid(child.pid) == child.pid)
        before = native.is_before_exec(child.pid)
        with open(fifo, "w"):
            until(lambda: Path(f"/proc/{child.pid}/comm").read_text() == "cat\n")
            return before, native.is_before_exec(child.pid)

    assert in_supervisor(work, program) == (True, False)


@needs_root
def test_a_users_child_is_before_its_exec_also_to_a_root_that_may_not_trace_it(place, program):
    os.mkfifo(fifo := str(place / "fifo"))

    async def work(reaper):
        child = reaper.spawn(Launch(["/bin/cat"], user=NOBODY, streams=(File(fifo, os.O_RDONLY), None, None)))
        until(lambda: "Uid:\t65534" in Path(f"/proc/{child.pid}/status").read_text())
        os.seteuid(1)
        answer = native.is_before_exec(child.pid)
        os.seteuid(0)
        return answer

    assert in_supervisor(work, program) is True


def asked(program, ask):
    """Returns whether the answer took a fork, and the answer."""

    async def work(reaper):
        forks = count_forks()
        answer = await ask(reaper)
        await helper.dismiss()
        return bool(forks), answer

    return in_supervisor(work, program)


@pytest.mark.parametrize("kind", ["program", "long", "text", "directory", "fifo", "link", "absent", "nul"])
def test_a_script_reads_the_same(place, program, kind):
    path = place / kind
    if kind in ("program", "long", "text"):
        path.write_text("#!/bin/sh\n#CHOOK --timeout 7\n" + "#\n" * MAX_HEADER_BYTES * (kind == "long"))
        path.chmod(0o644 if kind == "text" else 0o755)
    {"directory": os.mkdir, "fifo": os.mkfifo, "link": partial(os.symlink, "absent")}.get(kind, str)(path)
    script = Script(Hook.PROLOG, str(path) + "\0" * (kind == "nul"), 5, may_go=True)
    shortcut = shortcuts.file(script.path, MAX_HEADER_BYTES, scripts._rules_of_program)
    question = partial(scripts._rules_in, script, "")
    found = asked(program, lambda reaper: helper.ask(reaper, question, 30, None, shortcut))
    assert found == (kind not in ("program", "long"), question())


@pytest.mark.parametrize("names", [None, [], ["10-a", "20-\udcff", ".hidden", "b~", "new\nline"]])
def test_a_directory_lists_the_same(place, program, names):
    companion, directory = Script(Hook.PROLOG, "/csupervisor-prolog", 5), place / "prolog.d"
    if names is not None:
        (directory / "directory").mkdir(parents=True)
    for name in names or ():
        (directory / name).symlink_to("directory")
    shortcut = shortcuts.directory(
        str(directory), partial(companions.scripts_among, companion, str(directory))
    )
    question = partial(companions.expanded, [companion], str(place / "config.yaml"))
    found = asked(program, lambda reaper: helper.ask(reaper, question, 30, None, shortcut))
    assert found == (names is None, question()) and len(found[1]) == (3 if names else 0)


@pytest.mark.parametrize("uid, groups", [(0, ()), (65534, (7, 9)), (54321, (7,))])
def test_a_user_is_found_the_same(program, uid, groups):
    ask = partial(users.look_up, told=User("", uid, 0, groups), cancel=None)
    user, account = asked(None, ask)[1]
    assert asked(program, ask) == (uid == 54321, (user, account))
    assert user is None if uid == 54321 else user.groups[: len(groups)] == groups


def test_a_program_that_cannot_be_started_leaves_all_to_forks(place):
    (broken := place / "broken").touch()
    assert both_ways(Launch(["/bin/true"]), place, broken, by_c=False)[0] == OK
    assert asked(broken, partial(users.look_up, told=User("", 0, 0, ()), cancel=None))[1][0].name == "root"


@pytest.mark.parametrize("is_native", [False, True])
def test_time_in_which_we_were_stopped_does_not_count_against_the_helper(program, monkeypatch, is_native):
    monkeypatch.setattr(users, "SECONDS", 0.5)
    monkeypatch.setattr(helper, "SECOND_CHANCE_SECONDS", 30)  # for a slow machine

    async def ask(reaper):
        asyncio.get_running_loop().call_soon(
            time.sleep, 1
        )  # the timeout has begun, and the question has not gone
        return await users.look_up(reaper, User("", 0, 0, ()), None)

    assert asked(program if is_native else None, ask)[1][0].name == "root"
