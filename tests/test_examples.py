"""The demo, and the hooks in examples/hooks as a site would install them."""

import os
import pwd
import re
import shutil
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from .harness import PATIENCE, Site

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def install(site, **settings):
    """Copies the hooks, and edits the settings at their tops."""
    here = site.directory
    settings = {"base": here / "scratch", "log": here / "usage.log", "writable": f"({here})"} | settings
    settings = {"min_disk_mib": 1, "min_memory_mib": 1} | settings
    unused = set(settings)
    for source in (EXAMPLES / "hooks").iterdir():
        text = source.read_text()
        for name, value in settings.items():
            text, count = re.subn(rf"(?m)^{name}=.*", f"{name}={value}", text)
            unused -= {name} if count else set()
        site.write(source.name, text, source.stat().st_mode & 0o755)
    assert not unused


def test_the_demo_runs_all_ten_hooks_in_order(site):
    done = subprocess.run(
        [EXAMPLES / "demo/run.sh"], env=site.env, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 0, done.stderr
    assert "GREETING=HelloWorld and MANPATH=(unset)" in done.stdout
    assert " ".join(re.findall(r"(?m)^(\S+) .* ok ", done.stdout)) == (
        "CrunProlog CranectldProlog Prolog TaskProlog --task-prolog task "
        "--task-epilog TaskEpilog CrunEpilog Epilog CranectldEpilog"
    )


def test_the_hooks_pass_a_strict_check_and_so_does_the_config_in_their_readme(site):
    install(site)
    done = site.call("check", "--strict", "--json")
    assert (done.status, done.json()["findings"]) == (0, [])
    snippet = re.search(r"```yaml\n(.*?)```", (EXAMPLES / "README.md").read_text(), re.DOTALL)[1]
    (site.directory / "hooks").symlink_to(".")
    from_readme = site.call("check", "--strict", "--json", "-C", site.write("readme.yaml", snippet))
    assert from_readme.stdout.replace("/hooks/", "/").replace("readme.yaml", "config.yaml") == done.stdout


def test_a_jobs_tasks_share_a_private_tmpdir_that_ends_with_it(site):
    install(site)
    done = site.run('stat -c "%n %a" "$(dirname "$(mktemp)")"', "-n2", "--job-id", 4100000007)
    assert (done.status, done.messages) == (0, [])
    assert done.stdout == f"{site.directory}/scratch/job_4100000007 700\n" * 2
    assert list((site.directory / "scratch").iterdir()) == []


def test_scratch_is_made_and_removed_without_following_links(site):
    install(site)
    precious = site.write("elsewhere/precious", "kept")
    (site.directory / "scratch").mkdir(0o755)
    (site.directory / "scratch/job_4100000008").symlink_to(precious.parent)
    task = f'ls -A "$TMPDIR"; ln -s {precious.parent} "$TMPDIR/dir"; ln -s {precious} "$TMPDIR/file"'
    done = site.run(task, "--job-id", 4100000008)
    assert (done.status, done.stdout, done.messages) == (0, "", [])
    assert precious.read_text() == "kept"
    assert list((site.directory / "scratch").iterdir()) == []


@pytest.mark.parametrize("fault", ["link", "writable by all"])
def test_scratch_refuses_a_base_that_a_user_could_change(site, fault):
    install(site)
    base = site.directory / "scratch"
    if fault == "link":
        base.symlink_to(site.write("elsewhere/file", "").parent)
    else:
        base.mkdir()
        base.chmod(0o1777)
    assert site.run("note ran").status == 125
    assert site.notes == []
    assert "only root may write" in site.node()["reason"]


@pytest.mark.skipif(os.geteuid() != 0, reason="running a job as another user needs root")
def test_scratch_belongs_to_the_jobs_user_who_cannot_swap_it():
    with tempfile.TemporaryDirectory() as directory, closing(Site(directory)) as site:
        install(site)
        task = 'stat -c %u "$TMPDIR"; mkdir -m 0 "$TMPDIR/shut"; ! mv "$TMPDIR" "$TMPDIR.x" 2>/dev/null'
        done = site.run(task, "--user", "nobody")
        assert (done.status, done.stdout) == (0, f"{pwd.getpwnam('nobody').pw_uid}\n")
        assert list((site.directory / "scratch").iterdir()) == []


@pytest.mark.parametrize(
    ("settings", "finding"),
    [
        ({"mounts": "(/ /proc/self)"}, "/proc/self is not mounted"),
        ({"writable": "(/proc)"}, "/proc is not writable"),
        ({"min_disk_mib": 2**50}, f"MiB free, below {2**50}"),
        ({"min_memory_mib": 2**50}, f"MiB of memory is available, below {2**50}"),
    ],
)
def test_a_sick_node_drains_with_the_finding_as_its_reason(site, settings, finding):
    install(site, **settings)
    assert site.run("note ran").status == 125
    assert site.notes == []
    assert re.fullmatch(rf"Prolog \S+/90-health.sh .*: exited 1: .*{finding}", site.node()["reason"])


def test_the_usage_log_gets_one_line_per_job_whatever_its_name(each_site, has_cgroups):
    install(each_site)
    assert each_site.run("exit 3", "-A", "lab", "-J", "two\nlines").status == 3
    (line,) = (each_site.directory / "usage.log").read_text().splitlines()
    cpu, peak = (r"[0-9.]+", r"(\d+|-)") if has_cgroups and not each_site.wrapper else (r"\S+", r"\S+")
    usage = rf"cpu_seconds={cpu} peak_mib={peak}"
    assert re.fullmatch(rf"\S+ job=\d+ user=\S+ account=lab exit=3 {usage} name=\$'two\\nlines'", line)


def test_a_usage_log_that_cannot_be_written_drains_nothing(site):
    install(site, log="/dev/full")
    done = site.run()
    assert done.status == 0
    assert done.said("10-usage.sh", "only logged")
    assert site.node()["state"] == "IDLE"


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_hooks_pass_shellcheck():
    assert subprocess.run(["shellcheck", *(EXAMPLES / "hooks").glob("*.sh")]).returncode == 0
