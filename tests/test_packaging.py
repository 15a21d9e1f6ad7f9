"""A wheel built from this tree, installed as a user would. Needs the package index."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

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
    for name in ["pyproject.toml", "README.md"]:
        shutil.copy(ROOT / name, target)
    return shipped


def test_the_wheel_is_complete_and_runs_a_job_on_a_machine_with_no_compiler(tmp_path):
    pip = [sys.executable, "-m", "pip"]
    shipped = copy_sources(tmp_path / "source")
    call(*pip, "wheel", "--no-deps", "./source", cwd=tmp_path, CC="/bin/false")
    (wheel,) = tmp_path.glob("csupervisor-*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == shipped

    call(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path)
    # pip's cache could hold a wheel that a compiler once made.
    install = ["--python", "venv/bin/python", "install", "--no-cache-dir", "--use-pep517", wheel]
    call(*pip, *install, cwd=tmp_path, CC="/bin/false")

    (tmp_path / "config.yaml").write_text("JobLifecycleHook:\n  TaskProlog: /bin/true\n")
    run = ["venv/bin/csupervisor", "run", "-C", "config.yaml", "--state-dir", tmp_path / "state", "--"]
    assert call(*run, "true", cwd=tmp_path) == ""
    assert call(*run, "echo", "hello", cwd=tmp_path) == "hello\n"
