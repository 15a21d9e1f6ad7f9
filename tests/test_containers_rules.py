"""The decisions about containers that need no runtime."""

from contextlib import nullcontext

import pytest

from csupervisor.containers.configs import pod_name
from csupervisor.containers.images import pull_policy
from csupervisor.containers.rootfs import check_paths
from csupervisor.containers.running import outcome_of
from csupervisor.containers.spec import Image, SubidRule, Subids
from csupervisor.containers.subids import ranges
from csupervisor.rules.errors import Problem
from csupervisor.rules.outcome import Exited, Signalled
from csupervisor.rules.spec import User

BOB = User("bob", 1001, 1002, (1002,))
RULES = (SubidRule(1, 10, 1, 1), SubidRule(1000, 10, 100000, 1000))
MANAGED = Subids(True, RULES, RULES)


def tables(directory, subuid=None, subgid=None):
    for name, text in (("subuid", subuid), ("subgid", subgid)):
        if text is not None:
            (directory / name).write_text(text)
    return [path.read_text() for path in sorted(directory.glob("sub?id"), reverse=True)]


@pytest.mark.parametrize(
    ("name", "policy"),
    [
        ("box", "Always"),
        ("box:latest", "Always"),
        ("localhost:5000/box", "Always"),
        ("box@sha256:00", "Always"),
        ("localhost:5000/box:1", "IfNotPresent"),
    ],
)
def test_the_default_pull_policy(name, policy):
    assert pull_policy(Image(name)) == policy


def test_an_image_does_not_show_its_password():
    assert "s3cret" not in repr(Image("box", password="s3cret"))


def test_a_pods_name_is_a_dns_label():
    assert pod_name(7, "GPU_01..lab") == "job-7-gpu-01-lab"
    assert pod_name(7, "n" * 56 + ".lab") == "job-7-" + "n" * 56


def test_only_a_number_that_a_signal_could_give_is_a_signal():
    assert [*map(outcome_of, (128, 129, 192, 193, 255))] == [
        Exited(128),
        Signalled(1),
        Signalled(64),
        Exited(193),
        Exited(255),
    ]


def test_unmanaged_ranges_are_the_first_by_name_or_uid(tmp_path):
    tables(tmp_path, "# note\nbobby:5:5\n1001:300:10\nbob:400:10\n", "bob:500:20")
    assert ranges(BOB, Subids(), str(tmp_path)) == ((300, 10), (500, 20))


def test_managed_ranges_are_entered_once(tmp_path):
    tables(tmp_path, subuid="alice:100000:1000")
    for _ in range(2):
        assert ranges(BOB, MANAGED, str(tmp_path)) == ((101000, 1000), (102000, 1000))
    assert tables(tmp_path) == ["alice:100000:1000\nbob:101000:1000\n", "bob:102000:1000\n"]


@pytest.mark.parametrize(
    ("subids", "subuid", "subgid", "words"),
    [
        (Subids(), "bob:0:65536\n", "bob:9:9\n", "cannot be mapped"),
        (Subids(), "bob:9:9\n", "", "needs a range for bob in .*subgid"),
        (MANAGED, "", "bob:9:9\n", "gives bob 9 ids from 9"),
        (MANAGED, "eve:101999:5\n", "", "overlaps another user's"),
        (MANAGED._replace(gids=RULES[:1]), "", "", "covers gid 1002"),
        (MANAGED._replace(uids=(SubidRule(0, 2000, 1, 1 << 31),)), "", "", "cannot be mapped"),
    ],
)
def test_a_bad_range_is_refused_and_nothing_is_written(tmp_path, subids, subuid, subgid, words):
    before = tables(tmp_path, subuid, subgid)
    with pytest.raises(Problem, match=words):
        ranges(BOB, subids, str(tmp_path))
    assert tables(tmp_path) == before


def paths(root, destinations, cwd):
    """Checks a container with the runtime's usual mounts and the user's."""
    for name, target in {"up": "../../m/x", "to-m": "/m", "loop": "loop", "back": "/dev/../m"}.items():
        (root / name).symlink_to(target)
    usual = {"/proc": "proc", "/dev": "tmpfs", "/dev/pts": "devpts", "/sys": "sysfs"}
    mounts = [{"destination": path, "type": kind, "source": kind} for path, kind in usual.items()]
    mounts += [{"destination": path, "type": "bind", "source": "/binds/0"} for path in destinations]
    mounts += [{"destination": "/etc/hosts", "type": "bind", "source": "/pod/hosts"}]
    check_paths(str(root), {"mounts": mounts, "linux": {}, "process": {"cwd": cwd}}, "/binds")


@pytest.mark.parametrize(
    ("destinations", "cwd", "words"),
    [
        (["/m", "/mx/y", "/dev/shm", "/etc/passwd"], "/to-m/", None),
        (["/m"], "/m/x", "directory /m/x is inside the mount at /m,"),
        (["/to-m"], "/up", "directory /up is inside the mount at /m,"),
        (["/m", "/to-m/x"], "/", "point /to-m/x is inside the mount at /m,"),
        (["/etc"], "/", "point /etc/hosts is inside the mount at /etc,"),
        (["/dev"], "/", "device /dev/null is inside the mount at /dev,"),
        (["/dev/x"], "/", "point /dev/x is inside the mount at /dev,"),
        ([], "/proc/self", "inside the mount at /proc,"),
        ([], "/back", "inside the mount at /dev,"),
        ([], "/to-m/..", "has '..' in it"),
        ([], "/loop", "too many links"),
    ],
)
def test_a_path_may_end_at_a_mount_and_not_enter_it(tmp_path, destinations, cwd, words):
    with pytest.raises(Problem, match=words) if words else nullcontext():
        paths(tmp_path, destinations, cwd)
