"""A companion's scripts, for a job whose extern step knows nothing of them: `unclaimed HOOK JOB`.

That step is upstream's or an earlier release's, or began before the config named the companion. So the scripts
have only craned's variables, and a failure is craned's to act on.
"""

import os
import sys
from contextlib import suppress

from ..config import companions, document
from ..config.hooks import interpret
from ..engine.console import Console
from ..engine.context import Context
from ..engine.hooks import Runner, Setting
from ..procs import inheritance, linux, marks, users
from ..procs.loop import run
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
    chosen, hooks = document.chosen_path(None, linux.environment_of(os.getppid())), HookConfig()
    with suppress(Problem):  # the default timeouts will do
        hooks = interpret(document.load(chosen)).hooks
    ourselves = Script(hook, companions.NAMES[hook], hooks.timeout(hook))
    account, log = users.ourselves(), _Log(to_stderr)
    env = {**linux.original_environment(), "HOME": account.home, "USER": account.name}
    env.pop("LC_CTYPE", None)  # Python's
    env["CRANE_SCRIPT_CONTEXT"] = hook
    inherited, reaper = inheritance.take(), Reaper(marks.new_owner().id)
    context = Context(job_id, reaper, log, Ledger(None, job_id, 0, log), Outside(reaper), inherited)
    failed = await Runner(context).run(
        companions.expanded([ourselves], chosen or document.DEFAULT_PATH),
        Setting(account, lambda _: env, umask=inherited.umask),
    )
    return int(log.drained or bool(failed and hook is Hook.PROLOG))


if __name__ == "__main__":
    os._exit(run(main(Hook(sys.argv[1]), int(sys.argv[2]))))
