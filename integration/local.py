"""A site whose jobs go beneath a cgroup of their own, which is looked at without the `cgroup` package."""

import os
import shutil
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from tests.harness import Site, until

MOUNT = Path("/sys/fs/cgroup")
V2 = (MOUNT / "cgroup.controllers").exists()
CONTROLLERS = [""] if V2 else ["memory", "freezer", "cpu", "cpuacct"]
MIB = 1 << 20


def hog(mebibytes):
    """A command that holds so much memory for a moment."""
    return f"dd if=/dev/zero of=/dev/null bs={mebibytes}M count=1 status=none"


def becoming(name):
    return ["setpriv", f"--reuid={name}", f"--regid={name}", "--init-groups"]


def cgroups_of(membership):
    """The distinct paths that a copy of /proc/PID/cgroup gives for our controllers."""
    lines = (line.split(":", 2) for line in membership.splitlines())
    return {path for _, names, path in lines if set(names.split(",")) & set(CONTROLLERS)}


class Tree:
    """A fresh cgroup in each hierarchy."""

    def __init__(self, controllers=CONTROLLERS):
        self.path = f"/test-{os.urandom(4).hex()}"
        self.directories = sorted({self.directory(name).resolve() for name in controllers})
        for directory in self.directories:
            directory.mkdir()

    def directory(self, controller="memory"):
        return MOUNT / ("" if V2 else controller) / self.path[1:]

    def below(self):
        tops = self.directories
        return sorted({os.path.relpath(path, top) for top in tops for path, _, _ in os.walk(top)} - {"."})

    def entering(self):
        """A wrapper that starts a command in it."""
        moves = "".join(f"echo $$ >{directory}/cgroup.procs && " for directory in self.directories)
        return ["sh", "-c", f'{moves}exec "$@"', "sh"]

    def close(self):
        def removed():
            for top in self.directories:
                for path, _, _ in os.walk(top, topdown=False):
                    with suppress(OSError):
                        os.rmdir(path)
            return not any(top.exists() for top in self.directories)

        until(removed, f"{self.path} to empty")


class LocalSite(Site):
    """Open to every user. Jobs get `--cgroup-root` unless there is a wrapper to place them."""

    def __init__(self, directory, tree):
        super().__init__(directory)
        self.tree = tree
        self.directory.chmod(0o1777)
        self.write("notes", "", 0o666)

    def start_job(self, body="true", *flags, **options):
        root = () if self.wrapper else ("--cgroup-root", self.tree.path)
        return super().start_job(body, *root, *flags, **options)


@contextmanager
def local_site():
    directory = tempfile.mkdtemp(prefix="site-", dir="/var/tmp")  # which a private /tmp does not hide
    try:
        with closing(Tree()) as tree, closing(LocalSite(directory, tree)) as site:
            yield site
    finally:
        shutil.rmtree(directory)
