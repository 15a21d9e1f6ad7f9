"""`run --mpi pmix`, with real Open MPI and MPICH, and with ranks that speak PMI badly."""

import ctypes.util
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from csupervisor.mpi.connection import Messages
from csupervisor.mpi.pmix import SERVER_FD, Type

from .harness import NO_CGROUPS, until
from .mpi import LIBRARIES, PMI, compiled, expected, ours

HOST = os.uname().nodename
MPI = ("--mpi", "pmix")


@pytest.fixture(autouse=True)
def shared_memory_only(site):
    """Or the libraries would listen on this machine's network."""
    site.env |= {"OMPI_MCA_btl": "self,vader", "UCX_TLS": "self,sm"}


@pytest.fixture(params=LIBRARIES)
def ranks(request, site):
    return site.write("ranks", compiled(request.param), 0o755)


def said(done):
    return [line for line in ours(done.stderr) if NO_CGROUPS not in line]


def lines(done):
    return sorted(done.stdout.splitlines(keepends=True))


def server_of(running):
    """A task beside it has an empty command line in the middle of an exec, and none once it has ended."""
    children = (p for p in psutil.process_iter(["ppid", "cmdline"]) if p.info["ppid"] == running.pid)
    (server,) = (p for p in children if " ".join(p.info["cmdline"] or ()).endswith("] pmix"))
    return server


def test_ranks_make_one_world_between_their_task_hooks(each_site, ranks):
    each_site.hooks(TaskProlog="note before $PMI_RANK", TaskEpilog="note after $PMIX_RANK")
    done = each_site.call("run", *MPI, "-n", 3, ranks)
    assert (done.status, lines(done), done.messages) == (0, expected([0] * 3), [])
    assert sorted(each_site.notes) == [f"{when} {rank}" for when in ("after", "before") for rank in range(3)]


def test_the_variable_does_what_the_flag_does(site):
    ranks = site.write("ranks", compiled("mpich"), 0o755)
    done = site.run(str(ranks), "-n", 2, env={"CRANE_MPI_TYPE": "pmix"})
    assert (done.status, lines(done)) == (0, expected([0] * 2))


def test_a_step_of_an_allocation_takes_the_flag(site):
    ranks = site.write("ranks", compiled("mpich"), 0o755)
    done = site.alloc(f'test -z "$PMI_FD" && csupervisor run --mpi pmix {ranks}', "-n", 2)
    assert (done.status, lines(done)) == (0, expected([0] * 2))


@pytest.mark.parametrize("value", [None, "none"])
def test_other_steps_get_nothing_of_mpi(site, value):
    assert site.run("! env | grep -E '^PMI|^OMPI_MCA_schizo'", env={"CRANE_MPI_TYPE": value}).status == 0


@pytest.mark.parametrize(
    ("flags", "env", "status", "name"),
    [
        (["--mpi", "pmi2"], {}, 2, "--mpi"),
        ([], {"CRANE_MPI_TYPE": "pmi2"}, 125, "CRANE_MPI_TYPE"),
        (MPI, {"CRANE_PMIX_TIMEOUT": "soon"}, 125, "CRANE_PMIX_TIMEOUT"),
    ],
)
def test_a_bad_setting_is_named_and_nothing_runs(site, flags, env, status, name):
    done = site.run("note task", *flags, env=env)
    assert (done.status, site.notes) == (status, []) and done.said(name)


@pytest.mark.parametrize(
    ("action", "status", "words"),
    [
        ("abort 1 7", 7, "called MPI_Abort with code 7"),
        ("exit 1 0", 1, "ended before MPI_Finalize: exited 0"),
        ("crash 1 9", 137, "ended before MPI_Finalize: killed by SIGKILL"),
    ],
)
def test_one_ranks_end_is_the_steps_with_one_line_and_nothing_left(site, ranks, action, status, words):
    site.hooks(TaskEpilog="note epilog")
    done = site.run(f"keep $PMI_RANK; mark $PMI_RANK; exec {ranks} {action}", *MPI, "-n", 3)
    (line,) = said(done)
    assert done.status == status and f"rank 1 on {HOST} {words}" in line
    assert (site.survivors(), site.notes) == ([], ["epilog"] * 3)
    assert not os.path.exists(site.environment("0")["PMIX_SERVER_TMPDIR"])


def test_a_rank_that_leaves_out_a_scripts_second_program_ends_the_step(site):
    body = "init; ask cmd=finalize; ((PMI_RANK)) || { init; ask cmd=barrier_in; }"
    done = site.run(PMI + body, *MPI, "-n", 2)
    assert done.status == 1 and done.said("rank 1", "without the MPI_Init")


@pytest.mark.parametrize("order", ["first", "last"])
def test_a_rank_that_never_initializes_does_not_leave_the_others_waiting(site, order):
    site.hooks(TaskEpilog="touch $site/gone")
    waits = {"first": ("", "await gone"), "last": ("await in", "")}[order]
    body = f"if ((PMI_RANK)); then {waits[0]}\nexit; fi; {waits[1]}\ninit; touch $site/in; ask cmd=barrier_in"
    done = site.run(PMI + body, *MPI, "-n", 2)
    (line,) = said(done)
    assert done.status == 1 and f"rank 1 on {HOST} ended without the MPI_Init" in line


def test_a_rank_whose_prolog_fails_ends_the_step(site):
    site.hooks(TaskProlog="((CRANE_PROCID == 0))")
    done = site.run(PMI + "init; ask cmd=barrier_in", *MPI, "-n", 2)
    assert done.status == 125 and done.said("rank 1", "before MPI_Init", "TaskProlog")


def test_tasks_that_use_no_mpi_end_each_in_its_own_time(site):
    site.hooks(TaskEpilog="touch $site/gone")
    done = site.run("((PMI_RANK)) || await gone; echo $PMI_RANK", *MPI, "-n", 2)
    assert (done.status, done.stdout, done.messages) == (0, "1\n0\n", [])


def test_a_failure_after_finalize_ends_no_other_rank(site):
    site.hooks(TaskEpilog="touch $site/gone")
    body = "init; ask cmd=finalize; ((PMI_RANK)) && exit 3; await gone; note done"
    assert (site.run(PMI + body, *MPI, "-n", 2).status, site.notes) == (3, ["done"])


def test_a_time_limit_is_not_blamed_on_a_rank(site):
    done = site.run(PMI + "init; linger $PMI_RANK", *MPI, "-n", 2, "-t", "0:0:1")
    assert done.status == 124 and not done.said("rank")


def test_the_loss_of_the_pmix_server_ends_the_step(each_site):
    running = each_site.start_job("keep task; linger task", *MPI)
    each_site.process("task")
    server_of(running).kill()
    done = running.wait()
    assert done.status == 125 and done.said("PMIx", "SIGKILL")
    assert not os.path.exists(each_site.environment("task")["PMIX_SERVER_TMPDIR"])


def test_recovery_removes_what_a_killed_supervisor_left(each_site):
    running = each_site.start_job("keep task; linger task", *MPI)
    each_site.process("task")
    server, directory = server_of(running), Path(each_site.environment("task")["PMIX_SERVER_TMPDIR"])
    assert any(directory.iterdir())
    running.signal(signal.SIGKILL)
    running.wait()
    assert each_site.call("recover").status == 0
    assert not directory.exists()
    until(lambda: not server.is_running() or server.status() == psutil.STATUS_ZOMBIE)


def test_without_libpmix_mpich_works_and_one_line_says_what_open_mpi_needs(site):
    site.write("lib/libpmix.so.2", "not a library")
    ranks = site.write("ranks", compiled("mpich"), 0o755)
    done = site.call("run", *MPI, "-n", 2, ranks, env={"LD_LIBRARY_PATH": site.directory / "lib"})
    (line,) = said(done)
    assert (done.status, lines(done)) == (0, expected([0] * 2))
    assert "Open MPI" in line and "libpmix.so.2" in line


@pytest.mark.parametrize(
    ("header", "words"),
    [((Type.FENCE, 0, 0, 0, 1 << 30), "the limit is 32 MiB"), ((Type.ABORT, 1, 7, 0, 0), "out of place")],
    ids=["a huge fence", "no such rank"],
)
def test_the_pmix_server_is_trusted_no_more_than_a_rank(site, header, words):
    data = Messages.HEADER.pack(*header)
    body = f"char data[] = {{{', '.join(map(str, data))}}}; write({SERVER_FD}, data, sizeof data); pause();"
    source = site.write("lib/pmix.c", f"#include <unistd.h>\nvoid PMIx_server_init(void) {{ {body} }}")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", source.with_name("libpmix.so.2"), source], check=True)
    done = site.run("true", *MPI, env={"LD_LIBRARY_PATH": source.parent})
    (line,) = said(done)
    assert done.status == 0 and "no PMIx" in line and words in line


PMI2_CLIENT = """
import sys
from ctypes import *
pmi, text = CDLL("libpmi2.so.0"), create_string_buffer(1024)
spawned, size, rank, app, found = (c_int() for _ in range(5))
def call(name, *arguments):
    assert getattr(pmi, f"PMI2_{name}")(*arguments) == 0, name
    return text.value.decode()
call("Init", byref(spawned), byref(size), byref(rank), byref(app))
if sys.argv[1:] and rank.value:
    call("Abort", 1, b"out of luck")
job = call("Job_GetId", text, 1024).encode()
if rank.value == 1:
    call("Info_PutNodeAttr", b"segment", b"here")
seen = [call("Info_GetNodeAttr", b"segment", text, 1024, byref(found), 1)]
seen += [call("Info_GetJobAttr", b"PMI_process_mapping", text, 1024, byref(found))]
call("KVS_Put", b"key%d" % rank.value, b"from %d" % rank.value)
call("KVS_Fence")
seen += [call("KVS_Get", job, -1, b"key%d" % (1 - rank.value), text, 1024, byref(found))]
left, right, place = create_string_buffer(64), create_string_buffer(64), c_int()
assert pmi.PMIX_Ring(b"of %d" % rank.value, byref(place), byref(size), left, right, 64) == 0
seen += [place.value, left.value.decode(), right.value.decode()]
sys.stdout.write(f"{rank.value} {size.value} {seen}\\n")
call("Finalize")
"""


@pytest.mark.skipif(not ctypes.util.find_library("pmi2"), reason="needs Slurm's libpmi2")
def test_slurms_pmi2_client_is_served(site):
    command = ("run", *MPI, "-n", 2, sys.executable, "-c", PMI2_CLIENT)
    done = site.call(*command)
    assert (done.status, lines(done)) == (
        0,
        [
            f"{rank} 2 ['here', '(vector,(0,1,2))', 'from {1 - rank}', {rank}, 'of {1 - rank}', 'of {1 - rank}']\n"
            for rank in (0, 1)
        ],
    )
    done = site.call(*command, "abort")
    assert done.status == 1 and done.said("rank 1", "MPI_Abort", "out of luck")


PUT_FOR_EVER = """
import itertools, os
for number in itertools.count():
    os.write(1, b"cmd=put key=%d value=%01024d\\n" % (number, 0))
    os.read(1, 100)
"""
BAD_REQUESTS = {
    "an endless line": ("cat /dev/zero", "more than 4096 bytes"),
    "a long key": ("printf 'cmd=put key=%065d value=v\\n' 0", "key of 65 bytes"),
    "a long value": ("printf 'cmd=put key=k value=%01025d\\n' 0", "value of 1025 bytes"),
    "too many values": (f"{sys.executable} -c '{PUT_FOR_EVER}' 2>/dev/null", "32 MiB"),
    "unread replies": ("yes cmd=get_maxes", "unread"),
    "two barriers": ("printf 'cmd=barrier_in\\ncmd=barrier_in\\n'", "before the last was answered"),
    "an escape": ("printf 'cmd=\\033[2J\\xff\\n'", r"'\x1b[2J\xff' for a command"),
    "a word for a code": ("echo cmd=abort exitcode=seven", "'seven' for a number"),
    "a huge length": ("printf 'cmd=init pmi_version=2\\n999999'", "999999 bytes"),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_request_ends_the_step_and_names_the_rank(site, case):
    command, words = BAD_REQUESTS[case]
    done = site.run(f"if ((PMI_RANK)); then {{ {command}; }} >&$PMI_FD; fi; linger $PMI_RANK", *MPI, "-n", 2)
    (line,) = said(done)
    assert done.status == 125 and f"rank 1 on {HOST}" in line and words in line
    assert site.survivors() == []


def test_a_spawn_fails_and_the_program_goes_on(site, ranks):
    done = site.call("run", *MPI, "-n2", ranks, "spawn")
    assert (done.status, lines(done)) == (0, expected([0, 0]))


def test_a_spawn_of_two_programs_gets_one_error_and_one_line(site):
    part = r"printf 'mcmd=spawn\nnprocs=1\ntotspawns=2\nspawnssofar=%d\narg1=cmd=abort\n' {} >&$PMI_FD"
    body = f"{part.format(1)}; echo endcmd >&$PMI_FD; {part.format(2)}; ask endcmd; ask cmd=get_appnum"
    done = site.run(PMI + body, *MPI)
    (line,) = said(done)
    assert done.stdout == "cmd=spawn_result rc=-1 msg=not_supported\ncmd=appnum rc=0 appnum=0\n"
    assert "MPI_Comm_spawn" in line


def test_an_unknown_request_gets_an_error(site):
    done = site.run(PMI + "ask cmd=novelty", *MPI)
    assert (done.status, done.stdout) == (0, "cmd=novelty_result rc=-1 msg=not_supported\n")


def test_the_words_of_an_abort_are_kept(site):
    done = site.run(PMI + "init; ask cmd=abort exitcode=3 message=out of luck", *MPI)
    assert done.status == 3 and done.said("code 3: out of luck")


def test_without_libpmix_open_mpi_fails_and_does_not_run_as_jobs_of_size_1(site):
    ranks = site.write("ranks", compiled("openmpi"), 0o755)
    done = site.call("run", *MPI, "-n2", ranks, env={"CRANE_PMIX_LIBRARY": "/no/libpmix.so"})
    assert done.status != 0 and done.stdout == "" and done.said("no PMIx", "/no/libpmix.so")


@pytest.mark.parametrize(("tasks", "type", "warnings"), [(2, None, 1), (2, "none", 0), (1, None, 0)])
def test_several_tasks_of_an_mpi_program_without_the_flag_are_told_so(site, ranks, tasks, type, warnings):
    env = {"CRANE_MPI_TYPE": type, "PATH": f"/nowhere:{ranks.parent}:{site.env['PATH']}"}
    env["OMPI_MCA_btl"] = "self"  # alone, Open MPI 5 leaves its shared memory behind
    done = site.call("run", "-n", tasks, ranks.name, env=env)
    assert (done.status, lines(done)) == (0, expected([0]) * tasks)
    assert ["2 jobs of size 1" in line for line in said(done)] == [True] * warnings


def test_a_wrapper_may_use_the_low_descriptors(site, ranks):
    done = site.run(f"exec 3>&1 4>&2 5</dev/null 9</dev/null; {ranks}", *MPI, "-n2")
    assert (done.status, lines(done)) == (0, expected([0, 0]))


@pytest.mark.parametrize(("tasks", "value"), [(1, ""), (2, "1")])
def test_open_mpi_is_told_to_yield_only_with_more_ranks_than_cpus(site, tasks, value):
    site.wrapper = ["taskset", "-c", str(min(os.sched_getaffinity(0))), *site.wrapper]
    done = site.run("echo $OMPI_MCA_mpi_yield_when_idle", *MPI, "-n", tasks)
    assert done.stdout == f"{value}\n" * tasks
