"""Root's state directory when others have a hand in it, and when its disk is full."""

import errno
import json
import os
import shutil
import subprocess
from contextlib import suppress

import pytest

from .local import local_site

pytestmark = pytest.mark.native


@pytest.fixture
def site():
    with local_site() as site:
        yield site


@pytest.fixture
def small_disk(site):
    site.state.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256k,mode=700", "tmpfs", site.state], check=True)
    yield
    subprocess.run(["umount", "--lazy", site.state], check=True)


def fill(site):
    filler = site.state / "filler"
    filler.mkdir()
    for number, path in enumerate(list(site.state.glob("*/*.json"))):
        with suppress(FileNotFoundError):
            os.link(path, filler / str(number))  # so that removing it makes no room
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)), open(filler / "zeros", "ab", 0) as file:
        while True:
            file.write(bytes(4096))


def stored(site):
    """Every stored file, which must be whole."""
    files = site.state.rglob("*.json")
    return [json.loads(path.read_text()) for path in files]


def test_roots_state_is_in_var_lib_by_default(site):
    assert site.run(env={"CSUPERVISOR_STATE_DIR": None}).status == 0
    assert os.stat("/var/lib/csupervisor").st_mode & 0o077 == 0


@pytest.mark.parametrize(("uid", "gid", "mode"), [(1000, 0, 0o700), (0, 2000, 0o770), (0, 0, 0o1777)])
def test_a_state_directory_that_a_user_can_write_is_refused(site, uid, gid, mode):
    site.state.mkdir()
    os.chown(site.state, uid, gid)
    site.state.chmod(mode)
    for done in (site.run("note task"), site.call("recover")):
        assert done.status != 0
        assert done.said(site.state)
    assert (site.notes, os.listdir(site.state)) == ([], [])


def test_a_users_link_in_place_of_the_state_directory_is_refused(site):
    target = site.write("roots/file", "").parent
    site.state.symlink_to(target)
    os.lchown(site.state, 1000, 1000)
    assert (site.run().status, os.listdir(target)) == (125, ["file"])


def test_a_ledger_file_of_a_users_is_not_obeyed(site):
    site.hooks(Epilog="note epilog")
    job = site.start_job("linger task")
    site.process("task")
    job.kill()
    (path,) = site.state.glob("owed/*.Epilog.json")
    os.chown(path, 1000, 1000)
    done = site.call("recover")
    assert (done.status, site.notes) == (1, [])
    assert done.said(path, "another user")


def test_a_job_that_cannot_be_written_down_is_refused_and_leaves_nothing(site, small_disk):
    site.hooks(Prolog="note prolog")
    fill(site)
    done = site.run("note task")
    assert (done.status, site.notes, site.tree.below(), stored(site)) == (125, [], [], [])
    assert done.said(site.state, "No space left")


def test_a_disk_that_fills_during_a_job_costs_neither_its_result_nor_its_epilogs(site, small_disk):
    site.hooks(Prolog="mark prolog; await gate", TaskEpilog="note task epilog", Epilog="note epilog")
    job = site.start_job("exit 3")
    site.process("prolog")
    fill(site)
    site.open_gate("gate")
    assert (job.wait().status, site.notes, site.tree.below()) == (3, ["task epilog", "epilog"], [])
    assert all(file["format"] == 1 for file in stored(site))
    assert site.call("recover").said("nothing to recover")


def test_a_drain_is_not_lost_to_a_full_disk(site, small_disk):
    """A full disk is a likely reason for the Epilog to have failed."""
    site.hooks(Epilog="mark epilog; await gate; exit 1")
    job = site.start_job()
    site.process("epilog")
    fill(site)
    site.open_gate("gate")
    job.wait()
    shutil.rmtree(site.state / "filler")
    assert site.node()["state"] == "DRAIN"
