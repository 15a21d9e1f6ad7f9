"""Plays jobs on this node, one after another, and checks each."""

import pprint
import shutil
from collections import Counter
from contextlib import nullcontext

from ..containers import Containerd, installed
from ..standins import EMULATED, Node
from . import (
    STATE,
    changes,
    confinement,
    drains,
    endings,
    job_report,
    other_jobs,
    promises,
    questions,
    results,
)
from .draw import draw
from .plan import NEED_FUSE, NODE_HOOKS
from .scene import Scene
from .troubles import has_fuse

CHECKS = {
    "promise 1": promises.early_tasks,
    "promise 2": promises.missed_epilogs,
    "promise 3": results.untrue_results,
    "promise 4": promises.leftovers,
    "promise 5": promises.excess_privilege,
    "the rule of drains": drains.wrong_drains,
    "the rule of counts": other_jobs.untrue_counts,
    "the rule of changes": changes.stale_scripts,
    "the rule of privacy": confinement.foreign_directories,
    "the rule of limits": confinement.broken_limits,
    "the rule of endings": endings.wrong_endings,
    "the rule of reports": job_report.wrong_reports,
    "the rule of stat": questions.untrue_answers,
}


def play(seed, supervisor):
    """Returns the job's seed, counts, violations and story, in a form that JSON can carry."""
    plan = draw(seed)
    if lacks_fuse := plan.has(*NEED_FUSE) and not has_fuse():
        plan = draw(seed, fuse=False)
    pod = plan.pod and installed() and not EMULATED  # or else it is played as a plain job
    with Containerd() if pod else nullcontext() as runtime, Node(supervisor, keep_template=True) as node:
        scene = Scene(plan, node, runtime)
        scene.run()
        found = _violations(scene)
    if found:  # or the next job would be blamed for the same
        shutil.rmtree(STATE, ignore_errors=True)
    counts = _counts(scene) + Counter({"Troubles/no FUSE": int(lacks_fuse)})
    return {"seed": seed, "counts": dict(counts), "violations": found, "story": _story(scene)}


def _whose(trial):
    return f"neighbour {trial.plan.number}: " if trial.plan.number else ""


def _violations(scene):
    return [
        (name, _whose(trial) + text)
        for name, check in CHECKS.items()
        for trial in scene.trials
        for text in dict.fromkeys(check(trial))
    ]


def _counts(scene):
    """What took place, not what was planned."""
    plan, job = scene.plan, scene.job
    counts = Counter([f"Jobs/{plan.label}", f"Faults/{job.struck}", f"Hostile/{plan.hostility}"])
    if scene.troubled:
        counts[f"Troubles/{plan.trouble.kind}"] += 1
    counts["Allowed/drains"] = int(bool(scene.drains))
    counts["Allowed/drains refused"] = int(bool(scene.node.cranectld.refused))
    counts["Neighbours/jobs with"] = int(len(scene.trials) > 1)
    counts["Stat/questions"] = len(scene.answers)
    for trial in scene.trials:
        counts += trial.counts + _counts_of_a_job(trial)
        for answer in scene.answers:
            counts["Stat/tasks"] += len(list(questions.tasks_throughout(trial, answer)))
    return counts + _counts_of_settings(job)


def _counts_of_settings(job):
    plan, find = job.plan, job.witness.find
    counts = Counter(f"Settings/{name}" for name, value in vars(plan.settings).items() if value)
    counts["Endings/graces"] = len(find("saved", "task"))
    counts["Endings/bad exits"] = sum(
        step.kill_on_bad_exit and bool(find("begin", "task", step.number)) for step in plan.steps
    )
    counts["Rules/retries"] = len(find("retry"))
    for script in plan.of("Epilog"):
        if script.undoes:
            counts["Rules/undone" if find("begin", script.name) else "Rules/spared"] += 1
    return counts


def _counts_of_a_job(trial):
    plan, counts = trial.plan, Counter()
    scripts = {script.name: script for script in plan.scripts}
    for line in trial.witness.lines("begin"):
        if line.name == "task":
            counts[f"Tasks/{plan.steps[line.step - 1].tasks[line.task].kind}"] += 1
        elif script := scripts.get(line.name):
            counts[f"Hooks/{script.kind if script.only_task in (None, line.task) else 'ok'}"] += 1
        if line.hook in NODE_HOOKS:
            counts[f"Told/{ {'': 'nothing', '0': 'none'}.get(line.facts['node_jobs'], 'some') }"] += 1
    counts["Allowed/repeats" if trial.crashed else "Allowed/second runs"] = promises.repeated_epilogs(trial)
    if plan.number:
        counts[f"Neighbours/{plan.user}"] += 1
        counts["Neighbours/own state"] += plan.own_state
    if trial.may_be_refused and not trial.witness.find("begin", "task"):
        counts["Allowed/turned away"] += 1
    return counts


def _story(scene):
    parts = {
        "plan": pprint.pformat(scene.plan, width=150),
        "witness": "\n".join(map(str, scene.minutes.lines)),
        "results": f"{[trial.results for trial in scene.trials]}, drains {scene.drains}",
    }
    parts |= {f"stat, for {one.asker} from line {one.asked}": one.done.stdout for one in scene.answers}
    for trial in scene.trials:
        parts |= {_whose(trial) + title: text[-6000:] for title, text in trial.texts.items()}
    text = "\n".join(f"--- {title}\n{text.rstrip()}" for title, text in parts.items())
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)
