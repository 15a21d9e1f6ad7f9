"""Plays jobs on this node, one after another."""

import pprint
import shutil
from collections import Counter
from contextlib import nullcontext

from ..containers import Containerd, installed
from ..standins import EMULATED, Node
from .craned import CranedTrial
from .local import LocalTrial
from .plan import CRANED, draw
from .pod import PodTrial
from .promises import repeated_epilogs, violations
from .trial import STATE


def play(seed, supervisor):
    """Returns the job's seed, counts, violations and story, in a form that JSON can carry."""
    plan = draw(seed)
    pod = plan.pod and installed() and not EMULATED  # or else it is played as a plain job
    with Containerd() if pod else nullcontext() as runtime, Node(supervisor, keep_template=True) as node:
        if pod:
            trial = PodTrial(plan, node, runtime)
        else:
            trial = (CranedTrial if plan.door == CRANED else LocalTrial)(plan, node)
        trial.run()
        found = violations(trial)
    if found:  # or the next job would be blamed for the same
        shutil.rmtree(STATE, ignore_errors=True)
    return {"seed": seed, "counts": _counts(trial), "violations": found, "story": _story(trial)}


def _counts(trial):
    """What took place, not what was planned."""
    plan, scripts = trial.plan, {script.name: script for script in trial.plan.scripts}
    counts = trial.counts + Counter(
        [f"Jobs/{plan.label}", f"Faults/{trial.struck}", f"Hostile/{plan.hostility}"]
    )
    for line in trial.witness.lines:
        if line.event == "begin" and line.name == "task":
            counts[f"Tasks/{plan.steps[line.step - 1].tasks[line.task].kind}"] += 1
        elif line.event == "begin" and (script := scripts.get(line.name)):
            counts[f"Hooks/{script.kind if script.only_task in (None, line.task) else 'ok'}"] += 1
    counts["Allowed/repeats" if trial.crashed else "Allowed/second runs"] = repeated_epilogs(trial)
    counts["Allowed/drains"] = int(bool(trial.drains))
    return dict(+counts)


def _story(trial):
    parts = {
        "plan": pprint.pformat(trial.plan, width=150),
        "witness": "\n".join(map(str, trial.witness.lines)),
        "results": f"{trial.results}, drains {trial.drains}",
    }
    text = "\n".join(f"--- {title}\n{text[-6000:].rstrip()}" for title, text in (parts | trial.texts).items())
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)
