"""Each fork of a whole job, and each of its changes to a file, fails in turn, and the promises still hold.

With CSUPERVISOR_TEST_EVERY_POINT=1, calls that are plainly equivalent are failed too, each with every error.
"""

import errno
import os
import re
import shutil
import zlib
from typing import NamedTuple

import pytest

from .standins.node import RUN
from .trap import ONLY, Call, preloaded, steady, trapped
from .whole_job import JOB, OWES, Faults, exported, opened, owed_by

pytestmark = pytest.mark.native

EVERY = os.environ.get("CSUPERVISOR_TEST_EVERY_POINT") == "1"
CGROUPS = "/sys/fs/cgroup/"
SECOND_CGROUP_FILES = re.compile(rf"{CGROUPS}(cpu[^/]*|blkio|devices|freezer|systemd)/|memsw")
# If a failure here lasted, no job could start.
NEEDED_BY_EVERY_JOB = re.compile(rf"/tmp/crane|{RUN}/job_|/var/crane/craned/scripts|{CGROUPS}.*crane/job_")


class Point(NamedTuple):
    call: Call
    error: int
    lasting: bool = False  # the state disk goes on failing until the job has ended

    def __str__(self):
        return f"{errno.errorcode[self.error]} {'from' if self.lasting else 'at'} {self.call}"


def errors_of(call):
    """What the kernel can answer, the likeliest first."""
    if call.name == "fork":
        return [errno.EAGAIN]
    if call.path.startswith(CGROUPS):  # out of ids, or mounted read-only
        return {"mkdir": [errno.ENOSPC, errno.EROFS], "write": []}.get(call.name, [errno.EROFS])
    if call.name in ("open", "unlink", "truncate") or (call.name == "create" and os.path.exists(call.path)):
        return [errno.EROFS]
    return [errno.EROFS, errno.ENOSPC] if call.name == "rename" else [errno.ENOSPC, errno.EROFS]


def fails_on(call, error):
    """Whether a call fails on a disk that is full, or read-only. A full one still takes empty files."""
    return error == errno.EROFS or call.name in ("write", "mkdir")


def prepare(door, cold):
    if cold:
        door.node.end_template()
        shutil.rmtree(RUN, ignore_errors=True)


def rehearse(name, cold=False):
    """Plays the job with no fault. Returns its calls, each with its errors, and the state directory's path."""
    calls = {}

    def note(call):
        if call.name != "unlink" or os.path.lexists(call.path):
            calls[call] = errors_of(call)

    if name != "run":
        with opened(name) as door:  # starts the template, and makes the cgroups that jobs share
            door.play()
            assert door.leftovers() == []
    with opened(name) as door:
        prepare(door, cold)
        with trapped(note):
            ended = door.play()
            assert door.leftovers() == []
        assert (ended.code, sorted(name for name, *_ in door.notes)) == (3, sorted(door.hooks))
    return calls, f"{door.state}"


def single_failures(calls):
    written = {(call.who, call.path) for call in calls if call.name == "write"}

    def stands_for_itself(call):
        if call.path.startswith(CGROUPS):
            second = call.name == "mkdir" and "/freezer/" in call.path  # leaves a cgroup half made
            return second or "freezer.state" in call.path or not SECOND_CGROUP_FILES.search(call.path)
        if call.name == "create":  # the write fails with more to clear up
            return (call.who, call.path) not in written and call.number == 1
        if call.name in ("rename", "sync") or call.path.endswith(".log"):
            return call.number == 1
        return True

    return [
        Point(call, error)
        for call, errors in calls.items()
        if call.name != "unlink" and (EVERY or stands_for_itself(call))
        for error in (errors if EVERY else errors[:1])
    ]


def lasting_failures(calls, state):
    usual = {errno.ENOSPC: ("write",), errno.EROFS: ("rename", "unlink")}
    return [
        Point(call, error, lasting=True)
        for call in calls
        for error in usual
        if call.path.startswith(state) and fails_on(call, error)
        if EVERY or (call.name in usual[error] and call.number == 1)
    ]


def play_with(point, name, cold):
    """False if the job never came to that point."""
    reached = []

    def decide(call):
        if str(call) == str(point.call):
            reached.append(call)
            return point.error
        if (
            reached
            and point.lasting
            and call.path.startswith(str(door.state))
            and fails_on(call, point.error)
        ):
            return point.error
        return None

    with opened(name) as door:
        prepare(door, cold)
        with trapped(decide):
            ended = door.play()
            left = door.leftovers()
        print(ended)
        read_only = point.lasting and point.error == errno.EROFS  # so nothing could be struck out
        check_hooks(door, once=not read_only)
        check_result(door, ended)
        if "/csupervisor/hooks/" in point.call.path:  # a worker that cannot leave its cgroup cannot remove it
            left = [thing for thing in left if "/csupervisor/worker_" not in thing]
        assert not left, f"left: {left}"
        if read_only:
            assert door.command("recover").status == 0
        assert not door.owed_files(), f"left: {door.owed_files()}"
        if reached and reached[0].path.startswith(str(door.state)):
            check_record(door)
        if drains := door.drains():
            assert NEEDED_BY_EVERY_JOB.match(point.call.path), f"drained: {drains}"
            door.resume()
        assert door.next_job_runs(), "the next job failed"
        left = door.leftovers()
        assert not left, f"left after the next job: {left}"
    return bool(reached)


def check_hooks(door, *, once):
    notes = door.notes
    names = [name for name, *_ in notes]
    order = [name for name in OWES if name in door.hooks]
    begun = [name for name in names if name in OWES]
    assert begun == order[: len(begun)], f"a prolog was passed over or repeated: {begun}"
    assert not (missing := owed_by(door, notes) - set(names)), f"owed, and never run: {sorted(missing)}"
    assert not once or len(names) == len(set(names)), f"an epilog ran twice: {names}"
    for number, (name, *seen) in enumerate(notes):
        # A second run has only those that the disk took.
        if name in ("task", "task_epilog", "TaskEpilog") and name not in names[:number]:
            assert exported(notes) <= set(seen), f"{name} lacks exports: it has {seen}"
        assert "0" not in seen, f"{name} was told of a success"


def check_result(door, ended):
    assert ended.failed, f"a false success: {ended}"
    if "task" in [name for name, *_ in door.notes]:
        assert ended.code == 3, f"the task's result was lost: {ended}"
    else:
        assert ended.code != 3 and ended.reason.strip(), f"a failure with no reason: {ended}"


def check_record(door):
    """There may be none."""
    listed = [job["status"] for job in door.json("show", "--list") if job["job_id"] == JOB]
    assert set(listed) <= {"Failed", "Unknown"}, f"the record says {listed}"


def sweep(points, name, part=(0, 1), *, at_least, cold=False):
    """Plays one part of the points. Each node finds them anew, so a point's name decides its part."""
    ours = [point for point in points if zlib.crc32(str(point).encode()) % part[1] == part[0]]
    faults, missed = Faults(), []
    for point in (ours := [point for point in ours if ONLY in str(point)]):
        with faults.at(point):
            if not play_with(point, name, cold):
                missed.append(str(point))
    print(f"{len(ours)} of {len(points)} points; not reached: {missed}")
    faults.check()
    # A few calls depend on the job's pace, such as the saving of its record while it runs.
    assert ONLY or (len(points) >= at_least and len(ours) - len(missed) >= 0.8 * len(ours) > 0)


def in_parts(count):
    return pytest.mark.parametrize("part", [(n, count) for n in range(count)], ids=lambda part: part[0] + 1)


@pytest.fixture(autouse=True)
def trap():
    with preloaded():
        yield


@in_parts(3)
@pytest.mark.parametrize("name", ["run", "RunInJob"])
def test_one_call_fails(name, part):
    calls, _ = rehearse(name)
    assert {call.name for call in calls} >= {"fork", "create", "open", "write", "sync", "mkdir", "rename"}
    sweep(single_failures(calls), name, part, at_least=60)


def test_one_call_of_an_extern_step_with_the_companions_fails():
    calls, _ = rehearse("companions")
    if not EVERY:  # the batch step, the records and the cgroups are as under RunInJob
        usual = {(call.who, call.name, steady(call.path)) for call in rehearse("RunInJob")[0]}
        calls = {
            call: errors
            for call, errors in calls.items()
            if (call.who, call.name, steady(call.path)) not in usual
            or (call.who == f"{JOB}.0" and (call.name in ("fork", "bind") or "Epilog" in call.path))
        }
    sweep(single_failures(calls), "companions", at_least=8)


def test_one_call_of_a_cold_start_fails():
    calls = {
        call: errors
        for call, errors in rehearse("RunInJob", cold=True)[0].items()
        if call.who in ("front", "template")
        and (call.name == "fork" or call.path.startswith(str(RUN)) or "template" in call.path)
    }
    sweep(single_failures(calls), "RunInJob", at_least=5, cold=True)


@pytest.mark.parametrize("error", [errno.ENOSPC, errno.EROFS], ids=["full", "read-only"])
@pytest.mark.parametrize("name", ["run", "RunInJob", *["companions"] * EVERY])
def test_the_state_disk_fails_from_one_call_on(name, error):
    points = [point for point in lasting_failures(*rehearse(name)) if point.error == error]
    sweep(points, name, at_least=8)
