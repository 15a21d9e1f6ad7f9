"""Where a rehearsal treats a script better than the configured cluster would, or as another user."""

import os
import re

from ..config.companions import advice
from ..config.hooks import HOOK_KEYS, Config
from ..config.scripts import read_head, why_passed_over
from ..rules.environment import HOOK_VARIABLES
from ..rules.header import KEYWORD, rule_lines
from ..rules.hooks import NODE_HOOKS


def differences(config: Config, *, verbose: bool) -> list[str]:
    """Unless `verbose`, a script is named only if its text shows that it relies on the difference. It can block."""
    lines = []
    for hook in HOOK_KEYS:
        for script, runner in config.scripts(hook):
            if runner == "csupervisor" or why_passed_over(script):
                continue
            head = read_head(script.path)
            named = dict.fromkeys(map(bytes.decode, re.findall(rb"\b(?:CRANE|SLURM)_[A-Z_]+", head)))
            # cranectld gives its hooks none of the job's variables, and crun's get none here either.
            lost = {"craned": [name for name in named if name in HOOK_VARIABLES], "cranectld": list(named)}
            uses = ([KEYWORD] if rule_lines(head) else []) + lost.get(runner, [])
            if uses or (verbose and runner in lost):
                what = ", ".join(uses) or "csupervisor's variables"
                fix = f"; {advice(hook)}" if runner == "craned" else ""
                lines.append(f"in the cluster {runner} runs {hook} {script.path}, without {what}{fix}")
    if os.geteuid() and any(map(config.scripts, NODE_HOOKS)):
        lines.append(
            f"the Prolog and Epilog run as you (uid {os.geteuid()}); in the cluster they run as root"
        )
    return lines
