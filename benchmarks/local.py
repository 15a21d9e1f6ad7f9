"""The measures that are taken from `csupervisor run`."""

import subprocess
import tempfile
from pathlib import Path

from integration.standins import PATIENCE, V2

from .hooks import Hooks
from .processes import timed

SCALE = 10


def has_run(program: str) -> bool:
    """CraneSched's own supervisor has no such command."""
    answer = subprocess.run(
        [program, "run", "--help"], stdin=subprocess.DEVNULL, capture_output=True, timeout=PATIENCE
    )
    return b"--ntasks" in answer.stdout


class Local:
    def __init__(self, program: str, hooks: Hooks, tasks: int, directory: Path) -> None:
        self._epilog, self._tasks = hooks.slow_task_epilog, tasks
        # On v2 our own cgroup holds processes, so its children would get no controllers.
        self._run = [program, "run", *(["--cgroup-root", "/"] if V2 else [])]
        home = Path(tempfile.mkdtemp(dir=directory))
        self._env = {"CSUPERVISOR_STATE_DIR": str(home / "state")}
        self._config = home / "config.yaml"
        self._config.write_text(f"JobLifecycleHook:\n  TaskEpilog: {self._epilog.path}\n")

    def run(self):
        return {"run": timed([*self._run, "--", "true"], self._env)}

    def wide(self):
        return {"wide": self._with_epilogs(self._tasks)}

    def scale(self):
        few, many = self._with_epilogs(self._tasks), self._with_epilogs(SCALE * self._tasks)
        return {"many": many, "scale": many / few}

    def _with_epilogs(self, tasks: int) -> float:
        with self._epilog.expected(tasks):
            return timed([*self._run, "-C", self._config, "-n", str(tasks), "--", "true"], self._env)
