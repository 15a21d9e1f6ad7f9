"""A companion's scripts, for a job whose extern step knows nothing of them: `unclaimed HOOK JOB`.

That step is upstream's, began before the config named the companion, or died with nothing written down. So the
scripts have only craned's variables, and a failure is craned's to act on.
"""

import os
import sys
from contextlib import suppress

from ..config import document
from ..config.companions import NAMES
from ..config.hooks import companions_hooks
from ..engine.console import Console
from ..engine.context import Context
from ..engine.epilogs import JobHooks
from ..procs import inheritance, marks, users
from ..procs.environ import environment_of
from ..procs.loop import run
from ..procs.offload import compute
from ..procs.outside import Outside
from ..procs.reaper import Reaper
from ..procs.stderr import to_stderr
from ..rules.errors import Problem
from ..rules.hooks import Hook, HookConfig, Script
from ..store.ledger import Ledger


class _Log(Console):
    drained = False

    def drain(self, reason: str) -> None:
        self.drained = True


async def main(hook: Hook, job_id: int) -> int:
    inherited, reaper = inheritance.take(), Reaper(marks.new_owner().id)
    chosen, hooks = document.chosen_path(None, environment_of(os.getppid())), HookConfig()
    with suppress(Problem):  # the default timeouts will do
        hooks = await compute(reaper, lambda: companions_hooks(chosen), document.READ_SECONDS)
    account, log = users.ourselves(), _Log(to_stderr)
    env = {**environment_of("self"), "HOME": account.home, "USER": account.name, "CRANE_SCRIPT_CONTEXT": hook}
    for name in ("LC_CTYPE", "PWD", "OLDPWD", "SHLVL", "_"):  # Python's, and the companion's shell's
        env.pop(name, None)
    ourselves, config_path = Script(hook, NAMES[hook], hooks.timeout(hook)), chosen or document.DEFAULT_PATH
    listed = JobHooks((ourselves,), env, account, umask=inherited.umask, config_path=config_path)
    no_ledger, outside = Ledger(None, job_id, 0, log), Outside(reaper, None, None, ())
    failed = await listed.run(Context(reaper, log, no_ledger, outside, inherited))
    return int(log.drained or bool(failed and hook is Hook.PROLOG))


if __name__ == "__main__":
    os._exit(run(main(Hook(sys.argv[1]), int(sys.argv[2]))))
