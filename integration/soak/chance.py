"""Two things that every part of a plan is drawn with: a weighted choice, and a moment of the job."""

from .plan import CRANED, EPILOGS, HUNG, PROLOGS, ROOT_HOOKS, RUN, Moment


def pick(random, weights):
    return random.choices(list(weights), list(weights.values()))[0]


def moment(random, plan, *, of_a_step=False):
    step = random.choice(plan.steps)
    of_job, of_step = _likely_lines(plan, step)
    return after(random, *random.choice(of_step if of_a_step else of_job + of_step))


def after(random, event, name, step=None):
    longest = 0.15 if event in ("start", "spawn") else random.choice([0, 0.003, 0.02, 0.1])
    return Moment(event, name, step, round(random.uniform(0, longest), 4))


def _likely_lines(plan, step):
    """Those of the job and those of the step, as (event, name, step)."""
    of_step = [("spawn", "step", step.number)] * (plan.door != RUN)
    of_job = [("start", "job", None)] + [("shutdown", "job", None)] * (plan.door == CRANED)
    of_job += [("call", "Prolog", None), ("call", "Epilog", None)] * plan.chained
    stopped = False
    for script in plan.scripts:
        if (script.hook in EPILOGS or not stopped) and script.kind not in HUNG:
            if script.hook in ROOT_HOOKS:
                of_job += [("begin", script.name, None)] * 2
            else:
                of_step.append(("begin", script.name, step.number))
        stopped |= script.hook in PROLOGS and script.fails(0)
    return of_job, of_step + [("begin", "task", step.number)] * (0 if stopped else 3)
