"""Draws what surrounds a job: a trouble of its node's, and its neighbours."""

from . import chance
from .plan import (
    ADDED,
    CRANED,
    DISKS,
    FIGHTS,
    FULL,
    HINDERED_KINDS,
    HOARD,
    HUNG,
    HUNG_DIRECTORY,
    HUNG_SCRIPT,
    NODE_HOOKS,
    PROLOGS,
    READ_ONLY,
    REMOVED,
    REPLACED,
    RUN,
    SITE_HOOKS,
    STALL,
    TASK_EPILOGS,
    USER_HOOKS,
    Plan,
    Script,
    Step,
    Task,
    Trouble,
)

TROUBLES = {
    None: 70,
    HUNG_SCRIPT: 4,
    HUNG_DIRECTORY: 1.5,
    HOARD: 4,
    STALL: 1.5,
    FULL: 5,
    READ_ONLY: 5,
    REPLACED: 3,
    ADDED: 3,
    REMOVED: 3,
}


def add_trouble(random, plan, kind, hooks):
    """`hooks` are those that csupervisor runs for this job."""
    if kind in DISKS:
        plan.trouble = Trouble(kind, moment=chance.moment(random, plan) if random.random() < 0.6 else None)
    elif kind in FIGHTS:
        _fight(random, plan, kind)
    elif kind in HUNG:
        _hang(random, plan, kind, hooks)
    else:
        _change(random, plan, kind, hooks)
    plan.scripts.sort(key=lambda script: hooks.index(script.hook))


def _append(plan, hook, *details):
    plan.scripts.append(script := Script(hook, len(plan.of(hook)), *details))
    return script


def let_prologs_succeed(plan):
    """Or the job might not get as far as its trouble."""
    for script in plan.of(*PROLOGS):
        if script.fails(0):
            plan.scripts[plan.scripts.index(script)] = Script(script.hook, script.index)


def _fight(random, plan, kind):
    let_prologs_succeed(plan)
    plan.steps = [Step(1, (Task(kind, random.choice([0, 0, 3]), 0),), plan.steps[0].batch)]
    plan.scripts = [script for script in plan.scripts if script.hook not in TASK_EPILOGS]
    hindered = random.choice(TASK_EPILOGS)
    for hook in TASK_EPILOGS:
        if hook == hindered or random.random() < 0.5:
            _append(plan, hook, HINDERED_KINDS[kind] if hook == hindered else "ok")
    plan.trouble = Trouble(kind)


def _hang(random, plan, kind, hooks):
    let_prologs_succeed(plan)
    weights = {hook: 6 if hook in SITE_HOOKS else 1 for hook in hooks}
    hook = random.choice(NODE_HOOKS) if kind == HUNG_DIRECTORY else chance.pick(random, weights)
    # The config's timeout will be short, and a user's script cannot lengthen it.
    gone = (*USER_HOOKS, hook) if kind == HUNG_DIRECTORY else USER_HOOKS
    plan.scripts = [script for script in plan.scripts if script.hook not in gone]
    plan.trouble = Trouble(kind, _append(plan, hook, kind).name)


def _change(random, plan, kind, hooks):
    hook = random.choice(
        [hook for hook in hooks if hook not in USER_HOOKS] if kind == REPLACED else NODE_HOOKS
    )
    script = _append(plan, hook)
    moment = chance.moment(random, plan)
    if random.random() < 0.5:  # in the script before it, since a list runs from its highest index
        moment = chance.after(random, "begin", _append(plan, hook, "slow").name)
    plan.trouble = Trouble(kind, script.name, moment)


def add_neighbours(random, plan, hooks):
    if plan.has(*HUNG) and plan.door == CRANED and plan.companions:
        return  # they would have the same scripts, and the same short timeout
    if random.random() < (0.5 if plan.has(HOARD, *DISKS) else 0.12):
        count = random.choice([1, 1, 1, 2, 2, 3])
        plan.neighbours = [_neighbour(random, plan, number + 1, hooks) for number in range(count)]


def _neighbour(random, plan, number, hooks):
    """A job that gives no cause for anything but success."""
    epilogs = ["forks"] if plan.has(HOARD) else ["ok", "ok", "slow"]
    scripts = [
        Script(hook, 0, "ok" if hook in PROLOGS else random.choice(epilogs))
        for hook in ("Prolog", "TaskProlog", "TaskEpilog", "Epilog")
        if hook in hooks and (hook in NODE_HOOKS or random.random() < 0.4)
    ]
    local = plan.door != CRANED
    own_state = local and random.random() < 0.25
    return Plan(
        seed=plan.seed,
        door=RUN if local else CRANED,
        flags=plan.flags,
        companions=plan.companions,
        scripts=scripts,
        steps=[Step(1, (Task("stay", random.choice([0, 0, 5]), 0),), not local and random.random() < 0.7)],
        umask=plan.umask,
        number=number,
        user=random.choice(["alice", "bob"]),
        own_state=own_state,
        arrives=chance.moment(random, plan) if random.random() < 0.5 else None,
        leaves=chance.moment(random, plan) if random.random() < 0.6 else None,
    )
