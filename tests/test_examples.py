"""The demo, and the hooks in examples/hooks as a site would install them."""

import os
import pwd
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from .harness import CSUPERVISOR, PATIENCE, Site

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def install(site, **settings):
    """Copies the hooks, and edits the settings at their tops."""
    here = site.directory
    settings = {"base": here / "scratch", "log": here / "usage.log", "writable": f"({here})"} | settings
    settings = {"min_disk_mib": 1, "min_memory_mib": 1} | settings
    settings |= {"driver": here / "driver", "nvidia_smi": here / "nvidia-smi"}
    unused = set(settings)
    for source in filter(Path.is_file, (EXAMPLES / "hooks").rglob("*")):
        text = source.read_text().replace("/opt/csupervisor/bin/csupervisor", CSUPERVISOR)
        for name, value in settings.items():
            text, count = re.subn(rf"(?m)^{name}=.*", f"{name}={value}", text)
            unused -= {name} if count else set()
        site.write(source.relative_to(EXAMPLES / "hooks"), text, source.stat().st_mode & 0o755)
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


def test_the_hooks_pass_a_strict_check(site):
    install(site)
    done = site.call("check", "--strict", "--json")
    assert (done.status, done.json()["findings"], len(done.json()["hooks"])) == (0, [], 7)


def fake_gpus(site, answers=""):
    """Three GPUs whose device numbers are not their indexes. The job gets 2 and 10."""
    gres = '[{name: gpu, type: a100, EnvInjector: nvidia, DeviceFileRegex: "/absent/nvidia[2,10,1]"}]'
    with site.config.open("a") as config:
        config.write(f"Nodes:\n- {{name: '{os.uname().nodename}', gres: {gres}}}\n")
    for bus, number in enumerate([10, 1, 2]):
        facts = f"Model: \t\t A100\nGPU UUID: \t GPU-of-{number}\nDevice Minor: \t {number}\n"
        site.write(f"driver/gpus/0000:0{bus}:00.0/information", facts)
    site.script(f'note "$*"; case "$*" in {answers} *ecc*) echo 0 ;; esac', "nvidia-smi")


def test_only_the_jobs_gpus_are_checked_and_reset(site):
    install(site)
    fake_gpus(site)
    assert (site.run().status, site.notes) == (0, [])
    done = site.run("note task", "--gres", "gpu:2")
    assert (done.status, done.messages) == (0, [])
    assert [note.split()[1] for note in site.notes[:4]] == ["GPU-of-2"] * 2 + ["GPU-of-10"] * 2
    assert site.notes[4:] == ["task", "--gpu-reset -i GPU-of-2", "--gpu-reset -i GPU-of-10"]


@pytest.mark.parametrize(
    ("answers", "status", "finding"),
    [
        ("*of-10*ecc*) echo 3 ;;", 125, "GPU 10 has 3 uncorrected memory errors"),
        ("*of-2*) echo GPU is lost; exit 15 ;;", 125, "GPU 2 does not answer: GPU is lost"),
        ("*of-2*apps*) echo 77 ;;", 125, "GPU 2 is still used by process 77"),
        ("--gpu-reset*of-2) echo In use; exit 255 ;;", 0, "GPU 2 was not reset: In use"),
    ],
)
def test_a_sick_gpu_drains_the_node_and_the_others_are_still_reset(site, answers, status, finding):
    install(site)
    fake_gpus(site, answers)
    assert site.run("true", "--gres", "gpu:2").status == status
    assert f"exited 1: {finding}" in site.node()["reason"]
    assert site.notes[-1] == "--gpu-reset -i GPU-of-10"


def test_a_gpu_that_the_driver_does_not_know_resets_nothing(site):
    install(site)
    fake_gpus(site)
    shutil.rmtree(site.directory / "driver")
    assert site.run("true", "--gres", "gpu:1").status == 125
    assert "GPU 2 is unknown to the driver" in site.node()["reason"] and site.notes == []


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


def test_a_licence_server_that_is_away_requeues_the_job_and_drains_nothing(site):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        install(site, server="127.0.0.1", port=server.getsockname()[1], partition="cad")
        assert site.run().status == 0
        assert site.run("note ran", "-p", "cad").said("does not answer")
        assert (site.show()["crane_exit_code"], site.node()["state"], site.notes) == (328, "IDLE", [])
        server.listen()
        assert (site.run("note ran", "-p", "cad").status, site.notes) == (0, ["ran"])


def test_the_readmes_rehearsal_passes_and_installs_nothing(site):
    commands = re.search(r"## Rehearse first.*?```sh\n(.*?)```", (EXAMPLES / "README.md").read_text(), re.S)[
        1
    ]
    assert "/etc/crane" not in commands
    commands = commands.replace("/root/hooks", f"{site.directory}/hooks").replace("--user nobody", "")
    edits = f"s,/opt/csupervisor/bin/csupervisor,{CSUPERVISOR},;s,^base=/var,base={site.directory},"
    done = subprocess.run(
        ["bash", "-ec", f"umask 022\n{commands}"],
        env=site.env | {"EDITOR": f"sed -i {edits}"},
        cwd=EXAMPLES.parent,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (done.returncode, f"{site.directory}/scratch/job_" in done.stdout) == (0, True), done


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
    assert subprocess.run(["shellcheck", *(EXAMPLES / "hooks").rglob("*.sh")]).returncode == 0
