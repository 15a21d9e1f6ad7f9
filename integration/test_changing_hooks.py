"""An administrator changes the scripts of a live node, whether a companion's directory or a glob lists them."""

import shutil
from pathlib import Path

import pytest

from .local import local_site
from .standins import CSUPERVISOR, PROBE, until
from .standins.chains import Chain
from .standins.node import CONFIG

ETC = CONFIG.parent


class Listing:
    """A Prolog of `prolog.d/*` and one job, through one of the three ways to have them."""

    def __init__(self, node, way, site):
        self.node, self._way, self._site = node, way, site
        self.settings = {"Prolog": f"{CSUPERVISOR}-prolog" if way == "companions" else "prolog.d/*"}

    def start(self, timeout=60):
        settings = self.settings | {"PrologTimeout": timeout}
        lines = "".join(f"  {key}: {value}\n" for key, value in settings.items())
        CONFIG.write_text(f"ControlMachine: ctld\nJobLifecycleHook:\n{lines}")
        if self._way == "run":
            flags = ["-C", CONFIG, f"--cgroup-root={self._site.tree.path}"]
            self._run = self._site.start("run", *flags, "--", "true")
        elif self._way == "companions":
            self._job = self.node.job().start()
            self._chain = Chain(self._job, self.settings["Prolog"])
        else:  # craned has expanded the glob
            listed = sorted(map(str, ETC.glob("prolog.d/*")), reverse=True)
            self._job = self.node.job(prologs=listed, hook_settings={"prolog_timeout": timeout}).start(
                wait=False
            )

    def finish(self):
        """Returns whether the job ran, and the drains."""
        if self._way == "run":
            done = self._run.wait()
            self.log = done.stderr
            return done.status == 0, self._site.node()["reasons"]
        job, ctld = self._job, self.node.cranectld
        assert self._way != "companions" or self._chain.succeeded()
        until(lambda: job.extern.reports or ctld.statuses, "the Prolog's end")
        ran = not ctld.statuses and job.run(job.batch("true")) == ("Completed", 0)
        self.log = job.extern.log.read_text()
        return ran, ctld.drains


@pytest.fixture(params=["run", "companions", "RunInJob"])
def listing(request, node):
    node.script("prolog.d/10-last", f"{PROBE} last; exit")
    with local_site() as site:
        yield Listing(node, request.param, site)


def held_before_the_others(listing, **options):
    gate = listing.node.gate()
    listing.node.script("prolog.d/90-first", str(gate))
    listing.start(**options)
    gate.reached()
    return gate


def test_a_file_that_is_not_executable_is_passed_over_and_logged(node, listing):
    node.script("prolog.d/README", "These scripts run before each job.", header="", mode=0o644)
    node.script("prolog.d/50-off", "exit 1", mode=0o644)
    (ETC / "prolog.d/old").mkdir()
    listing.start()
    assert (listing.finish(), node.seen.names) == ((True, []), ["last"])
    assert all(f"{name} is passed over: it is not executable" in listing.log for name in ("README", "50-off"))


@pytest.mark.parametrize(
    "change", [Path.unlink, lambda path: path.chmod(0o644)], ids=["removed", "switched off"]
)
def test_a_script_that_goes_while_a_job_is_in_the_one_before_is_passed_over(node, listing, change):
    script = Path(node.script("prolog.d/50", "exit 1"))
    gate = held_before_the_others(listing)
    change(script)
    gate.open()
    assert (listing.finish(), node.seen.names) == ((True, []), ["last"])


def test_a_script_that_goes_before_its_shell_has_opened_it_is_passed_over(node, listing):
    gate = node.gate()
    shell = node.script("slow-shell", f'{gate}; exec bash "$@"')
    script = Path(node.script("prolog.d/50", "exit 1", header=f"#!{shell}\n"))
    listing.start()
    gate.reached()
    script.unlink()
    gate.open()
    assert listing.finish() == (True, [])


@pytest.mark.parametrize("listing", ["run", "RunInJob"], indirect=True)
def test_a_script_that_the_config_also_names_outright_must_be_there(node, listing):
    listing.settings["Prolog"] += f", {node.script('prolog.d/50', 'true', mode=0o644)}"
    listing.start()
    ran, (reason,) = listing.finish()
    assert (ran, "Permission denied" in reason) == (False, True)


@pytest.mark.parametrize("listing", ["RunInJob"], indirect=True)
def test_a_directory_that_has_gone_whole_is_not_taken_for_an_empty_one(listing):
    gate = held_before_the_others(listing)
    shutil.rmtree(ETC / "prolog.d")
    gate.open()
    ran, (reason,) = listing.finish()
    assert (ran, "No such file" in reason) == (False, True)


def test_a_link_that_leads_nowhere_fails(listing):
    (ETC / "prolog.d/50").symlink_to("/not/mounted/check")
    listing.start()
    ran, (reason,) = listing.finish()
    assert (ran, "No such file" in reason) == (False, True)


def test_a_script_that_is_being_written_runs_when_closed_under_its_new_rules(node, listing):
    script = Path(node.script("prolog.d/50", ""))
    gate = held_before_the_others(listing)
    with script.open("w") as file:
        accessed = script.stat().st_atime_ns
        file.write("#!/bin/bash\n")
        file.flush()
        gate.open()
        until(lambda: script.stat().st_atime_ns != accessed, "the half-written script to be read")
        file.write(f"#CHOOK --on-failure warn\n{PROBE} new; exit 1\n")
    assert (listing.finish(), node.seen.names) == ((True, []), ["new", "last"])


def test_a_script_that_is_never_closed_fails_at_its_timeout(node, listing):
    with Path(node.script("prolog.d/50", "")).open("a"):
        listing.start(timeout=2)
        ran, (reason,) = listing.finish()
    assert (ran, "Text file busy" in reason) == (False, True)


def test_a_readme_among_the_task_hooks_that_craned_has_listed_fails_no_task(node):
    with CONFIG.open("a") as config:
        config.write("JobLifecycleHook:\n  TaskProlog: /etc/crane/task.d/*\n")
    readme = node.script("task.d/README", "Hooks for each task.", header="", mode=0o644)
    job = node.job(task_prologs=[readme]).start()
    assert job.run(job.batch("true")) == ("Completed", 0)
