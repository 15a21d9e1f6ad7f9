"""The `cgroup` package against the running kernel, whichever version it has."""

import errno
import os
import signal
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

import cgroup
from cgroup import CgroupError, Limits
from tests.harness import until

from .local import CONTROLLERS, MIB, V2, Tree, cgroups_of, hog

OURS = ("memory", "freezer", "cpu", "cpuacct", "cpuset")

pytestmark = [pytest.mark.kernel, pytest.mark.v1_guest]


@pytest.fixture
def top():
    with closing(Tree([*CONTROLLERS, "cpuset"])) as tree:
        top = cgroup.locate(tree.path, OURS)
        top.create(exist_ok=True)
        top.delegate()
        yield top
        top.kill()


@pytest.fixture
def leaf(top):
    leaf = top.child("leaf")
    leaf.create()
    return leaf


def start(group, body, **options):
    """A shell in the cgroup. It has joined by the time that this returns."""
    joins = "".join(f"echo 0 >{path} && " for path in group.join_files())
    shell = subprocess.Popen(["sh", "-c", f"{joins}echo && {{ {body}; }}"], stdout=-1, text=True, **options)
    assert shell.stdout.readline() == "\n"
    return shell


def output(group, body):
    return start(group, body).communicate()[0]


def control(group, v1, v2):
    directory = group.directory if V2 else group.paths[v1.partition(".")[0]]
    return Path(directory, v2 if V2 else v1)


def test_the_version_is_that_of_the_mounted_controllers():
    assert cgroup.version() == (2 if V2 else 1)


def test_current_is_the_cgroup_that_holds_this_process():
    assert all(
        str(os.getpid()) in Path(d, "cgroup.procs").read_text().split() for d in cgroup.current().directories
    )


def test_a_cgroup_is_found_by_path_by_directory_and_by_membership(leaf):
    membership = output(leaf, "cat /proc/self/cgroup")
    (path,) = cgroups_of(membership)
    found = [cgroup.locate(path, OURS), cgroup.locate(leaf.directory, OURS), cgroup.current(OURS, membership)]
    assert [group.paths for group in [*found, cgroup.reopen(leaf.paths)]] == [leaf.paths] * 4
    assert cgroup.locate(f"{path}/absent") is None


def test_a_name_is_made_once_and_a_later_cgroup_of_that_name_is_another(leaf):
    first = leaf.inodes()
    with pytest.raises(CgroupError, match="leaf") as refused:
        leaf.create()
    assert refused.value.errno == errno.EEXIST
    leaf.create(exist_ok=True)
    assert leaf.inodes() == first
    leaf.remove()
    assert leaf.inodes() == []
    leaf.create()
    assert all(old != new for old, new in zip(first, leaf.inodes(), strict=True))


@pytest.mark.skipif(V2, reason="needs several hierarchies")
def test_a_cgroup_is_made_in_every_hierarchy_or_in_none(top):
    child = top.child("half")
    os.mkdir(child.directories[-1])
    with pytest.raises(CgroupError):
        child.create()
    assert [path for path in child.directories if os.path.exists(path)] == child.directories[-1:]


def test_limits_reach_the_kernel(leaf):
    leaf.limit(Limits(cpus=1.5, memory=64 * MIB, memory_and_swap=96 * MIB))
    assert control(leaf, "cpu.cfs_quota_us", "cpu.max").read_text().split()[0] == "98304"
    assert int(control(leaf, "memory.limit_in_bytes", "memory.max").read_text()) == 64 * MIB
    swap = control(leaf, "memory.memsw.limit_in_bytes", "memory.swap.max")
    assert not swap.exists() or int(swap.read_text()) == (32 if V2 else 96) * MIB


def test_a_limit_can_be_lowered_and_raised(leaf):
    for size in (128 * MIB, 64 * MIB, 256 * MIB):
        leaf.limit(Limits(memory=size, memory_and_swap=size))
        assert int(control(leaf, "memory.limit_in_bytes", "memory.max").read_text()) == size


def test_a_quota_below_the_kernels_least_is_raised_to_it(leaf):
    leaf.limit(Limits(cpus=0.0001))
    assert control(leaf, "cpu.cfs_quota_us", "cpu.max").read_text().split()[0] == "1000"


def test_a_cpuset_binds_its_processes(leaf):
    last = max(os.sched_getaffinity(0))
    leaf.limit(Limits(cpu_ids=(last,)))
    assert control(leaf, "cpuset.cpus", "cpuset.cpus").read_text() == f"{last}\n"
    assert output(leaf, "grep Cpus_allowed_list /proc/self/status").split()[1] == str(last)


def test_a_refused_limit_names_the_file_and_the_value(leaf):
    with pytest.raises(CgroupError, match=r"99999.*leaf/cpuset\.cpus"):
        leaf.limit(Limits(cpu_ids=(99999,)))


def test_a_limit_without_its_controller_is_an_error(leaf):
    bare = leaf.child("bare") if V2 else cgroup.reopen({"freezer": leaf.paths["freezer"]})
    bare.create(exist_ok=True)
    with pytest.raises(CgroupError, match="memory controller is not available"):
        bare.limit(Limits(memory=64 * MIB))


def test_a_parents_limit_holds_its_children_and_only_the_victim_counts_the_kill(top, leaf):
    sibling = top.child("sibling")
    sibling.create()
    top.limit(Limits(memory=32 * MIB, memory_and_swap=32 * MIB))
    with start(leaf, f"exec {hog(100)}") as greedy:
        assert greedy.wait() == -signal.SIGKILL
    assert (top.oom_kills(), leaf.oom_kills(), sibling.oom_kills()) == (1, 1, 0)


def test_usage_includes_children_that_are_gone(top, leaf):
    output(leaf, hog(20))
    leaf.remove()
    assert 0 < top.usage().cpu_seconds < 60
    assert 20 * MIB <= top.usage().peak_memory < 60 * MIB


def test_a_running_process_can_be_adopted(top, leaf):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        leaf.adopt(process.pid)
        assert top.pids() == leaf.pids() == {process.pid}


def test_a_busy_tree_is_killed_and_then_removed_deepest_first(leaf):
    leaf.delegate()
    deep = leaf.child("deep")
    deep.create()
    with start(deep, "while :; do (sleep 200 &); sleep 0.01; done") as forker:
        until(lambda: len(leaf.pids()) > 5)
        with pytest.raises(CgroupError) as refused:
            leaf.remove()
        until(lambda: leaf.kill() or not leaf.pids())
    assert (refused.value.errno, forker.returncode) == (errno.EBUSY, -signal.SIGKILL)
    until(lambda: _removed(leaf))
    assert leaf.inodes() == []


def _removed(group):
    try:
        group.remove()
    except CgroupError:
        return False
    return True


def test_a_cgroup_can_be_used_again_after_a_kill(leaf):
    with start(leaf, "exec sleep 200"):
        leaf.kill()
    assert output(leaf, "echo alive") == "alive\n"


def test_a_cgroup_that_is_gone_is_empty_and_counts_as_removed(top):
    gone = top.child("gone")
    gone.kill()
    gone.remove()
    assert (gone.pids(), gone.oom_kills(), gone.usage()) == (set(), 0, (None, None))
