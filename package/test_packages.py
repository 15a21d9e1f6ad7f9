"""The deb and the rpm, in a Debian root that has no Python, compiler or network. Run by test.sh."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from csupervisor import __version__
from csupervisor.cli.arguments import COMMANDS
from integration.standins import Node, until
from integration.standins.chains import Chain
from integration.standins.node import CONFIG
from tests import mpi

REPOSITORY = Path(__file__).parent.parent
PACKAGES = Path(os.environ["CSUPERVISOR_TEST_PACKAGES"])
ROOT = Path("/var/tmp/debian")
SHARED = [
    "/proc",
    "/sys",
    "/dev",
    "/run",
    "/tmp",
    "/home",
    "/etc/crane",
    "/var/crane",
    "/var/lib/csupervisor",
    str(Node.scratch),
]
NEXT = "99.0"
HOSTILE = {"PYTHONHOME": "/nowhere", "PYTHONPATH": "/tmp/hostile", "PYTHONINSPECT": "1", "LANG": "zh_CN.GBK"}


def call(*argv, **options):
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{argv}\n{done.stdout}{done.stderr}"
    return done.stdout


def inside(*argv, **variables):
    return call("chroot", ROOT, *argv, env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", **variables})


def files():
    return set(inside("find", "/usr", "/opt", "/etc", "-xdev", "!", "-type", "d").splitlines())


class Deb:
    def __init__(self, work):
        (built,) = PACKAGES.glob("*.deb")
        self.this, self.next = shutil.copy(built, work), work / "next.deb"
        call("dpkg-deb", "--raw-extract", built, tree := work / "tree")
        call("sed", "-i", f"/^Version/s/{__version__}/{NEXT}/", tree / "DEBIAN/control")
        make_next_release(tree)
        call("dpkg-deb", "-Znone", "--build", tree, self.next)

    def install(self, package):
        inside("dpkg", "--install", package)

    def remove(self):
        inside("dpkg", "--purge", "csupervisor")


class Rpm:
    """The root has no rpm, so ours acts on it. Its database knows no glibc."""

    def __init__(self, work):
        (self.this,) = PACKAGES.glob("*.rpm")
        call("dpkg-deb", "--extract", *PACKAGES.glob("*.deb"), tree := work / "tree")
        make_next_release(tree)
        (spec := work / "spec").write_text((REPOSITORY / "package/csupervisor.spec").read_text())
        call("sed", "-i", f"s/@VERSION@/{NEXT}/; s/w6.gzdio/w0.gzdio/", spec)
        macros = [f"_topdir {work}", f"_rpmdir {work}", f"staged {tree}", f"_sourcedir {REPOSITORY}/package"]
        call("rpmbuild", "-bb", *(f"--define={macro}" for macro in macros), spec)
        (self.next,) = work.glob("*.rpm")

    def install(self, package):
        self._rpm("--upgrade", "--oldpackage", package)

    def remove(self):
        self._rpm("--erase", "csupervisor")

    def _rpm(self, *words):
        call("rpm", "--root", ROOT, "--dbpath", "/var/lib/rpm", "--nodeps", *words)


def make_next_release(tree):
    """Another version, whose metrics say that it is."""
    source = tree / "usr/lib/csupervisor/lib/packages/csupervisor/__init__.py"
    source.write_text(source.read_text().replace(__version__, NEXT))
    python = tree / "usr/lib/csupervisor/bin/python3"
    call(python, "-m", "compileall", "-f", "--invalidation-mode", "unchecked-hash", source)


@pytest.fixture(scope="module", params=[Deb, Rpm])
def packages(request, tmp_path_factory):
    ROOT.mkdir()
    call("tar", "-xf", os.environ["CSUPERVISOR_TEST_ROOT"], "-C", ROOT, "--exclude=./dev/*")
    for name in ("passwd", "group", "hosts"):
        shutil.copy(f"/etc/{name}", ROOT / "etc")
    assert inside("bash", "-c", "compgen -c python; compgen -c gcc; true") == ""
    yield request.param(tmp_path_factory.mktemp("packages"))
    assert str(ROOT) not in Path("/proc/self/mounts").read_text()
    shutil.rmtree(ROOT)


@contextmanager
def shared(path):
    for directory in (Path(path), target := ROOT / path[1:]):
        directory.mkdir(exist_ok=True)
    call("mount", "--rbind", "--make-rslave", path, target)
    try:
        yield
    finally:
        call("umount", "--lazy", target)


@pytest.fixture
def node(packages, tmp_path):
    """The stand-in craned, whose supervisor is the one that is installed in the root."""
    program = tmp_path / "csupervisor"
    program.write_text(f'#!/bin/sh\nexec chroot {ROOT} /usr/bin/csupervisor "$@"\n')
    program.chmod(0o755)
    with Node(program) as node, ExitStack() as stack:
        for path in SHARED:
            stack.enter_context(shared(path))
        before = files()
        packages.install(packages.this)
        yield node
        if (ROOT / "usr/bin/csupervisor").exists():
            packages.remove()
        assert files() == before


def test_what_is_installed_works_alone_whatever_python_is_told(node):
    Path("/tmp/hostile").mkdir(exist_ok=True)
    Path("/tmp/hostile/yaml.py").write_text("raise SystemExit(9)")
    config = node.script(
        "run.yaml", f"JobLifecycleHook: {{TaskProlog: {node.script('p', 'echo export A=1')}}}"
    )
    job = ["csupervisor", "run", "-C", config, "--user", "alice", "--", "sh", "-c", "echo $A $PYTHONHOME"]
    assert inside(*job, **HOSTILE) == "1 /nowhere\n"
    node.craned.env |= HOSTILE
    job = node.job().start()
    assert job.run(job.batch("exit 3")) == ("Failed", 3)
    job.end()
    assert node.leftovers() == []
    assert "Completed" in inside("setpriv", "--reuid=0", "csupervisor", "show", "--list")
    assert __version__ in inside("setpriv", "--reuid=1000", "csupervisor", "--version")
    every_module = (
        "import importlib, pkgutil, csupervisor, prctl\n"
        "for module in pkgutil.walk_packages(csupervisor.__path__, 'csupervisor.'):\n"
        "    module.name.endswith('__main__') or importlib.import_module(module.name)"
    )
    inside("/usr/lib/csupervisor/bin/python3", "-c", every_module, PYTHONHOME="/nowhere")


def test_the_companions_run_a_jobs_scripts(node, tmp_path):
    CONFIG.write_text(
        "JobLifecycleHook: {Prolog: /usr/bin/csupervisor-prolog, Epilog: /usr/bin/csupervisor-epilog}"
    )
    log = node.scratch / "log"
    for name in ("prolog", "epilog"):
        node.script(f"{name}.d/50", f"echo $CRANE_SCRIPT_CONTEXT $CRANE_JOB_USER >>{log}")
        node.script(tmp_path / name, f"exec /usr/sbin/chroot {ROOT} /usr/bin/csupervisor-{name}")
    job = node.job().start()
    assert Chain(job, tmp_path / "prolog").succeeded()
    assert job.run(job.batch("true")) == ("Completed", 0)
    assert Chain.epilog(job, tmp_path / "epilog").succeeded()
    job.end()
    assert node.leftovers() == []
    inside("csupervisor-prolog", CRANE_JOB_ID="7", **HOSTILE)  # of a job that another supervisor has
    assert log.read_text().splitlines() == ["Prolog alice", "Epilog alice", "Prolog"]


def test_its_python_serves_open_mpi_with_the_systems_libpmix(node):
    """The root has no MPI, so the installed files are run from outside it."""
    (ranks := node.scratch / "ranks").write_bytes(mpi.compiled("openmpi"))
    ranks.chmod(0o755)
    program = ROOT / "usr/bin/csupervisor"
    printed = call(program, "run", "--mpi", "pmix", "-n", "2", "--user", "alice", "-D", "/", "--", ranks)
    assert sorted(printed.splitlines(keepends=True)) == mpi.expected([0, 0])


def test_it_is_roots_alone_and_knows_nothing_of_where_it_was_built(node):
    ours = ["/usr/lib/csupervisor", *(f"/usr/bin/{script.name}" for script in (REPOSITORY / "bin").iterdir())]
    exposed = ["!", "-user", "root", "-o", "-perm", "/022", "-o", "!", "-perm", "-004"]
    assert inside("find", "-L", *ours, *exposed) == ""
    search = [
        "grep",
        "-rlE",
        f"csupervisor/runtime-|/tmp/tmp\\.|{REPOSITORY}/",
        *(f"{ROOT}{path}" for path in ours),
    ]
    assert subprocess.run(search, capture_output=True).stdout == b""
    assert (ROOT / "usr/share/doc/csupervisor/examples/README.md").exists()
    unit = ROOT / "usr/lib/systemd/system/multi-user.target.wants/csupervisor-recover.service"
    (start,) = (line for line in unit.read_text().splitlines() if line.startswith("ExecStart="))
    inside(*start.removeprefix("ExecStart=").split())


def test_man_pages_and_completion_follow_the_parsers(node):
    def page(name):
        return inside("zcat", f"/usr/share/man/man1/{name}.1.gz").replace("\\-", "-")

    def offered(*words):
        script = """source /usr/share/bash-completion/completions/csupervisor
            COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _csupervisor "$1"; echo "${COMPREPLY[@]}" """
        return inside("bash", "-c", script, "bash", "csupervisor", *words).split()

    assert all(f"csupervisor-{command}(1)" in page("csupervisor") for command in COMMANDS)
    assert all(script.name in page(script.name) for script in (REPOSITORY / "bin").iterdir())
    assert "--since TIME" in page("csupervisor-show") and "out-%j-%t.txt" in page("csupervisor-run")
    assert (offered("me"), offered("show", "--fa"), offered("node", "r")) == (
        ["metrics"],
        ["--failed"],
        ["resume"],
    )
    assert (offered("run", "--user", "ali"), offered("run", "--mem", "")) == (["alice"], [])
    assert offered("run", "--mpi", "") == ["pmix"] and "--mpi pmix" in page("csupervisor-run")


def test_jobs_and_owed_epilogs_outlast_an_upgrade_a_rollback_and_removal(node, packages):
    log = node.scratch / "epilogs"
    log.touch()
    log.chmod(0o666)
    note = node.script("note", f"echo $CRANE_JOB_ID $CRANE_SCRIPT_CONTEXT >>{log}")

    def started(job_id):
        job, gate = node.job(job_id, task_epilogs=[note], epilogs=[note]).start(), node.gate()
        step = job.launch(job.batch(f"{gate}; exit 7"))
        gate.reached()
        return job, step, gate

    def ends_well(job, step, gate):
        gate.open()
        assert step.finish() == ("Failed", 7)
        job.end()

    def loses_its_worker(job, step, _):
        step.kill_worker()
        until(lambda: f"{job.id} TaskEpilog" in log.read_text(), "the front to start recovery")
        step.wait_for_exit()
        step.clear()
        job.end()

    def release_of(step):
        return os.stat(f"/proc/{step.worker_pid}/exe").st_ino

    running = [started(job_id) for job_id in (1, 2, 3)]
    for package, version, job_id in [(packages.next, NEXT, 4), (packages.this, __version__, 5)]:
        packages.install(package)
        assert node.command("--version").stdout.split()[-1] == version
        running.append(started(job_id))
        assert release_of(running[-1][1]) == (ROOT / "usr/lib/csupervisor/bin/python3").stat().st_ino
        loses_its_worker(*running.pop(-2))
    ends_well(*running.pop(0))

    config = node.script("run.yaml", f"JobLifecycleHook: {{Epilog: {note}}}")
    suicide = ["run", "-C", config, "--job-id", 6, "--", "sh", "-c", "kill -KILL $PPID"]
    assert node.command(*suicide).returncode == -signal.SIGKILL
    packages.remove()
    assert "6 Epilog" in log.read_text()
    for job in running:
        ends_well(*job)
    assert node.leftovers() == []
    expected = [f"{job_id} {hook}" for job_id in range(1, 6) for hook in ("Epilog", "TaskEpilog")]
    assert sorted(log.read_text().splitlines()) == [*expected, "6 Epilog"]

    packages.install(packages.this)
    assert [job["job_id"] for job in json.loads(node.command("show", "--list", "--json").stdout)] == [
        1,
        2,
        3,
        4,
        5,
        6,
    ]
