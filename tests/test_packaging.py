"""This tree, installed by pip as a user would. Needs the package index."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from csupervisor import __version__

ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ["csupervisor", "cgroup"]


def call(*argv, cwd, **variables):
    env = {**os.environ, **variables}
    env.pop("PYTHONPATH", None)
    done = subprocess.run(
        argv, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, f"{argv}\n{done.stdout}{done.stderr}"
    return done.stdout


def copy_sources(target):
    for package in PACKAGES:
        shutil.copytree(ROOT / package, target / package, ignore=shutil.ignore_patterns("__pycache__"))
    shipped = {str(path.relative_to(target)) for path in target.rglob("*") if path.is_file()}
    shutil.copytree(ROOT / "bin", target / "bin")
    for name in ["pyproject.toml", "README.md"]:
        shutil.copy(ROOT / name, target)
    return shipped


def test_the_wheel_is_complete_and_runs_a_job_on_a_machine_with_no_compiler(tmp_path):
    pip = [sys.executable, "-m", "pip"]
    shipped = copy_sources(tmp_path / "source")
    call(*pip, "wheel", "--no-deps", "./source", cwd=tmp_path, CC="/bin/false")
    (wheel,) = tmp_path.glob("csupervisor-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if not name.startswith("csupervisor-")} == shipped

    call(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    # pip's cache could hold a wheel that a compiler once made.
    install = ["--python", "venv/bin/python", "install", "--no-cache-dir", "--use-pep517", wheel]
    call(*pip, *install, cwd=tmp_path, CC="/bin/false")

    (tmp_path / "config.yaml").write_text("JobLifecycleHook:\n  TaskProlog: /bin/true\n")
    run = ["venv/bin/csupervisor", "run", "-C", "config.yaml", "--state-dir", tmp_path / "state", "--"]
    assert call(*run, "true", cwd=tmp_path) == ""
    assert call(*run, "echo", "hello", cwd=tmp_path) == "hello\n"


def test_pip_installs_every_program_from_a_git_url(tmp_path):
    if not shutil.which("git"):
        pytest.skip("needs git")
    copy_sources(source := tmp_path / "source")
    shutil.copy(ROOT / ".gitignore", source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
        call(*git, *words, cwd=source, GIT_CONFIG_GLOBAL=os.devnull)
    install = ["install", "--no-deps", "--target", "installed", f"git+file://{source}"]
    call(sys.executable, "-m", "pip", *install, cwd=tmp_path)
    assert set(os.listdir(tmp_path / "installed/bin")) == set(os.listdir(ROOT / "bin"))
    version = call(sys.executable, "-m", "csupervisor", "--version", cwd=tmp_path / "installed")
    assert version == f"csupervisor {__version__}\n"


def test_the_packages_lock_every_dependency_and_the_notes_have_this_release():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *project["optional-dependencies"]["prctl"]]
    locked = re.findall("(?m)^(.+)==", (ROOT / "package/pip.lock").read_text())
    assert {re.match(r"[\w-]+", requirement)[0] for requirement in wanted} <= set(locked)
    assert f"\n## {__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


@pytest.mark.parametrize("command", ["run -- true", "show --list", "metrics"])
def test_a_command_does_not_pay_for_grpc(site, command):
    site.wrapper = [sys.executable, "-X", "importtime"]
    done = site.call(*command.split())
    assert done.status == 0 and done.said("asyncio") and not done.said("grpclib")


def test_a_plain_run_imports_neither_tls_nor_what_only_other_kinds_of_task_need(site):
    site.wrapper = [sys.executable, "-X", "importtime"]
    done = site.call("run", "--", "true")
    unneeded = ["_ssl", "csupervisor.containers", "csupervisor.mpi.kind", "csupervisor.craned"]
    assert (done.status, [name for name in unneeded if done.said(name)]) == (0, [])
