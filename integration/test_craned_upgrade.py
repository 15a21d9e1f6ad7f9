"""What release f866aa1 left owed under craned is run by this one.

`state-under-craned` is its state directory, copied while job 42's one task ran.
"""

import shutil
from pathlib import Path

import pytest

from .standins import ALICE, HOME, LAB, until

STATE = Path("/var/lib/csupervisor")
BOOTS = {"same-boot": Path("/proc/sys/kernel/random/boot_id").read_text().strip(), "rebooted": "0" * 8}


@pytest.mark.parametrize("boot", BOOTS)
@pytest.mark.parametrize("by", ["recover", "the next job"])
def test_its_owed_epilogs_run_once_in_order_and_may_drain(node, by, boot):
    shutil.copytree(Path(__file__).with_name("state-under-craned"), STATE)
    for path in [STATE, *STATE.rglob("*")]:
        path.chmod(0o700 if path.is_dir() else 0o600)
        if path.is_file():
            path.write_text(path.read_text().replace("@BOOT@", BOOTS[boot]))
    node.probed("own"), node.probed("TaskEpilog"), node.probed("Epilog", "exit 3")
    if by == "recover":
        assert node.command("recover").returncode == 0
    node.job(43, prologs=[node.probed("next")]).start().end()
    assert (node.leftovers(), node.seen.names) == ([], ["own", "TaskEpilog", "Epilog", "next"])
    for hook in (node.seen["own"], node.seen["TaskEpilog"]):
        assert (hook.numbers("Uid"), hook.numbers("Groups"), hook.cwd) == ({ALICE}, {ALICE, LAB}, HOME)
        assert (hook.env["SCRATCH"], hook.env["CRANE_PROCID"]) == ("/scratch/42", "0")
    epilog = node.seen["Epilog"]
    assert (epilog.numbers("Uid"), epilog.env["CRANE_JOB_ID"], epilog.env["CRANE_PROLOG_RAN"]) == (
        {0},
        "42",
        "1",
    )
    (reason,) = until(lambda: node.cranectld.drains, "a drain")
    assert "job 42" in reason and "exited 3" in reason
    assert list((STATE / "owed").iterdir()) == []
    assert '"Failed"' in node.command("show", "--json", 42).stdout
