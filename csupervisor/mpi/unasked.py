"""The tasks of a step that has not asked for MPI, whose command may yet be an MPI program.

Each task is then a job of size 1, which the user may well intend, so the step runs and one line says so.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from ..engine.context import Context
from ..engine.kinds import RunningTask, TaskKind
from ..procs.launch import DEFAULT_PATH, Launch, write_all
from ..procs.scopes import Scope
from ..rules.text import message
from .programs import mpi_of
from .settings import PMIX, TYPE_VARIABLE

# Open MPI 4 takes this for a sign that srun serves it, and fails. SLURM_STEPID has the same value.
SIGN_OF_SRUN = "SLURM_STEP_ID"
MAY_BE_OPEN_MPI = (".so.40", "mpi4py")
ADVICE = f"add --mpi {PMIX} or set {TYPE_VARIABLE}={PMIX}; {TYPE_VARIABLE}=none silences this"
MAX_WORDS = 8  # of the command, that are looked at


class Unasked(TaskKind):
    def __init__(self, words: Sequence[str], size: int) -> None:
        """`size` is the number of tasks on all nodes."""
        self._words, self._size = words[:MAX_WORDS], size

    async def start(self, context: Context, task_id: int, launch: Launch, scope: Scope) -> RunningTask:
        warns = task_id == 0 and self._size > 1 and TYPE_VARIABLE not in launch.env
        if self._words and (warns or SIGN_OF_SRUN in launch.env):
            launch = launch._replace(last_look=partial(self._look, warns))
        return await super().start(context, task_id, launch, scope)

    def _look(self, warns: bool, launch: Launch) -> Launch:
        library = mpi_of(self._words, launch.env.get("PATH", DEFAULT_PATH))
        if library and warns:
            line = f"the command uses MPI ({library}), and will run as {self._size} jobs of size 1: {ADVICE}"
            with suppress(OSError):
                write_all(2, message(line))
        if library.endswith(MAY_BE_OPEN_MPI):
            return launch._replace(
                env={name: value for name, value in launch.env.items() if name != SIGN_OF_SRUN}
            )
        return launch
