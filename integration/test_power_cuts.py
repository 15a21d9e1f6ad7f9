"""The power is cut at each write of a job's life, and after the next boot all that was owed is done.

The state directory is an ext4 image. The job is played once, and at each of its calls the image is copied as
the disk has it. Each copy that differs is then booted.
"""

import os
import re
import shutil
import subprocess
import tempfile
import uuid
import zlib
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import pytest

from .standins import CSUPERVISOR, processes
from .standins.node import RUN
from .trap import ONLY, preloaded, steady, trapped
from .whole_job import DOORS, JOB, Faults, exported, opened, owed_by

pytestmark = pytest.mark.native

BOOT_ID = "/proc/sys/kernel/random/boot_id"
EARLIER = JOB - 1
# No commits by the clock, and no flush of a file's data because it is renamed over another.
OPTIONS = "loop,noatime,noauto_da_alloc,commit=3600"


class Cut(NamedTuple):
    name: str
    image: bytes  # compressed
    notes: list  # of the scripts that had begun
    drains: list  # that cranectld had taken


@pytest.fixture
def image():
    """An empty file system. mount(8) gives it a free loop device, which the kernel clears at the unmount."""
    with tempfile.TemporaryDirectory(dir="/run") as directory:
        (path := Path(directory, "image")).write_bytes(bytes(4 << 20))
        mkfs = shutil.which("mkfs.ext4", path=f"{os.defpath}:/usr/sbin:/sbin") or pytest.skip("no mkfs.ext4")
        features = ["-O", "has_journal,^fast_commit", "-E", "lazy_itable_init=0,lazy_journal_init=0"]
        subprocess.run([mkfs, "-q", "-b1024", *features, path], check=True, capture_output=True)
        try:
            with mounted(path, top := Path(directory, "top")):
                top.chmod(0o700)
                (top / "lost+found").rmdir()
        except subprocess.CalledProcessError:
            pytest.skip("cannot mount an ext4 image on a loop device")
        yield path


@contextmanager
def mount(*words):
    subprocess.run(["mount", *words], check=True)
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", words[-1]], check=True)


def mounted(image, directory):
    directory.mkdir(exist_ok=True)
    return mount("-t", "ext4", "-o", OPTIONS, image, directory)


@contextmanager
def another_boot(directory):
    (boot_id := directory / "boot_id").write_text(f"{uuid.uuid4()}\n")
    with mount("--bind", boot_id, BOOT_ID):
        try:
            yield
        finally:
            if template := processes.template():
                processes.end(template)


def commit_journal(directory):
    """As any other program's fsync on that disk would. Names reach the disk, and unsynced data does not."""
    fd = os.open(directory, os.O_RDONLY)
    try:
        os.utime(fd)
        os.fsync(fd)
    finally:
        os.close(fd)


def contents(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def counters(door):
    done = door.command("metrics")
    assert done.status == 0, f"metrics fails: {done.stderr}"
    lines = re.findall(r"^(csupervisor_\w+_total\S*) (\S+)$", done.stdout, re.MULTILINE)
    return {name: float(value) for name, value in lines}


def reasons(door):
    """Of all the drains that `node` lists."""
    node = door.json("node")
    return node["reasons"] + [drain["reason"] for drain in (node["cluster"] or {}).get("drains", ())]


class Story:
    """An earlier job, all on the disk, and then the job that is cut. The Epilog of each drains the node."""

    def __init__(self, door, image, commits):
        self.door, self._image, self._commits, self.cuts = door, image, commits, []
        self._local = not hasattr(door, "node")
        door.endings["Epilog"] = "exit 1"
        with mounted(image, door.state):
            self._play(EARLIER)
            door.resume()
            self.record, self.counters = door.json("show", EARLIER), counters(door)
            self.reasons = reasons(door)
            subprocess.run(["sync", "--file-system", door.state], check=True)
            door.forget_notes()
            if self._local:  # a drained node would refuse the job, so this drain comes once it has begun
                door.endings["Prolog"] = (
                    f"{CSUPERVISOR} node drain --reason fans --state-dir {door.state} >&2"
                )
            with trapped(self._hear):
                self._play(JOB)
            self._cut("at the end")

    def _play(self, job_id):
        assert (self.door.play(job_id).code, self.door.leftovers()) == (3, [])
        assert any(f"job {job_id}" in reason for reason in self.door.drains())

    def _hear(self, call):
        # A write changes nothing on the disk until its sync, so the next call's cut is the same.
        if call.name == "fork" or (call.path.startswith(str(self.door.state)) and call.name != "write"):
            self._cut(f"before {call}")

    def _cut(self, name):
        if self._commits:
            commit_journal(self.door.state)
        while (data := self._image.read_bytes()) != self._image.read_bytes():
            pass  # the kernel was writing back
        drains = [] if self._local else self.door.drains()
        self.cuts.append(Cut(name, zlib.compress(data, 1), self.door.notes, drains))

    @contextmanager
    def disk_after(self, cut):
        self._image.unlink()
        self._image.write_bytes(zlib.decompress(cut.image))
        with mounted(self._image, self.door.state):
            yield

    def distinct_cuts(self):
        """Returns the cuts, grouped by the files that they leave."""
        found, files, known = {}, {}, set()
        for cut in self.cuts:
            if cut.image not in files:
                with self.disk_after(cut):
                    stored = contents(self.door.state).items()
                # An empty draft counts only the first time that one of its name is seen.
                drafts = {name for name, data in stored if name.endswith(".tmp") and not data}
                files[cut.image] = frozenset(file for file in stored if file[0] not in drafts & known)
                known |= drafts
            found.setdefault(files[cut.image], []).append(cut)
        return found

    def boot(self, cuts, seen):
        door = self.door
        for path in RUN.glob("*"):
            if not (path.name.startswith("template") or path.is_dir()):
                path.unlink()
        door.forget_notes()
        if not self._local:
            door.resume()
        with self.disk_after(cuts[0]):
            print({name: len(data) for name, data in sorted(contents(door.state).items())})
            if door.command("recover").status:
                again = door.command("recover")
                assert again.status == 0, f"recover goes on failing: {again.stderr}"
            print(*door.notes, sep="\n")
            assert not door.owed_files(), f"left: {door.owed_files()}"
            listed = reasons(door)
            for cut in cuts:
                self._check_epilogs(cut)
                self._check_drains(cut, listed)
            # Recovery brings many cuts to the same state, but for times and ids.
            if (
                shape := {(steady(name), bool(data)) for name, data in contents(door.state).items()}
            ) not in seen:
                seen.append(shape)
                self._check_history()
                door.resume()
                assert door.next_job_runs(), "the next job failed"
            assert not (left := door.leftovers()), f"left: {left}"

    def _check_epilogs(self, cut):
        notes = self.door.notes
        assert not (again := owed_by(self.door, notes)), f"a prolog or the task ran again, for {again}"
        missing = owed_by(self.door, cut.notes) - {name for name, *_ in cut.notes + notes}
        assert not missing, f"{cut.name}: owed, and never run: {sorted(missing)}"
        for name, *seen in notes:
            if name in ("task_epilog", "TaskEpilog"):
                assert exported(cut.notes) <= set(seen), f"{cut.name}: {name} lacks exports: it has {seen}"

    def _check_drains(self, cut, listed):
        assert set(self.reasons) <= set(listed), f"an earlier drain is lost: {listed}"
        names = [name for name, *_ in cut.notes]
        if self._local and "TaskProlog" in names:
            assert any("fans" in reason for reason in listed), (
                f"{cut.name}: the administrator's drain is lost"
            )
        if "Epilog" in names + [name for name, *_ in self.door.notes]:
            drains = listed if self._local else cut.drains + self.door.drains()
            assert any(f"job {JOB}" in reason for reason in drains), f"{cut.name}: the Epilog's drain is lost"

    def _check_history(self):
        door = self.door
        jobs = {job["job_id"]: job["status"] for job in door.json("show", "--list")}
        assert jobs.get(EARLIER) == "Failed", f"the earlier job is not listed: {jobs}"
        assert jobs.get(JOB, "Unknown") in ("Failed", "Unknown"), f"the record says {jobs[JOB]}"
        assert door.json("show", EARLIER) == self.record, "the earlier job's record has changed"
        now = counters(door)
        lower = {name.split("{")[0] for name, value in self.counters.items() if now.get(name, 0) < value}
        assert not lower, f"counters have gone down: {sorted(lower)}"


@pytest.mark.parametrize(
    ("name", "commits"),
    [
        *(pytest.param(name, False, id=f"{name}-only its own syncs") for name in DOORS),
        *(pytest.param(name, True, id=f"{name}-names before data") for name in ("run", "companions")),
    ],
)
def test_after_a_power_cut_recovery_pays_what_is_owed_and_nothing_older_is_lost(name, commits, image):
    faults, seen = Faults(), []
    with opened(name) as door:
        with preloaded():
            story = Story(door, image, commits)
        assert story.counters and len(story.cuts) > 50
        distinct = story.distinct_cuts()
        print(f"{len(story.cuts)} cuts, {len(distinct)} distinct")
        assert len(distinct) > (20 if commits else 3)
        if commits:  # or the disk is kinder than it is meant to be
            assert any(not data and not name.endswith("lock") for files in distinct for name, data in files)
        with another_boot(image.parent):
            for cuts in distinct.values():
                if any(ONLY in cut.name for cut in cuts):
                    with faults.at(cuts[0].name):
                        story.boot(cuts, seen)
    print(f"{len(seen)} states after recovery")
    faults.check()
