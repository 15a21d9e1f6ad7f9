"""The rule of drains: the node is drained on evidence against it, only then, and before it is given away."""

from .plan import (
    CRANED,
    DISKS,
    HUNG,
    JOB_EPILOGS,
    KILLS_OF_THE_EXTERN,
    NODE_HOOKS,
    PROLOGS,
    READ_ONLY,
    SITE_HOOKS,
    TIMED_KINDS,
)
from .promises import owed_epilogs


def _culprits(trial):
    """Each script that really failed, and whether that must have led to a verdict.

    It said so itself, was written to outrun its timeout, or lies on a mount that does not answer.
    """
    plan, witness = trial.plan, trial.witness
    # An epilog runs until there is a verdict. A prolog's can be forestalled.
    cut_short = trial.crashed or trial.struck in ("cancel", "kill-client")
    for script in plan.of(*SITE_HOOKS):
        if script.kind in HUNG:
            owed = any(owed for epilog, _, owed in owed_epilogs(trial) if epilog == script)
            yield script, not cut_short if script.hook in PROLOGS else owed
        elif script.hook in NODE_HOOKS:
            said_so = any(line.detail != "0" for line in witness.lines("end", script.name))
            if said_so or (script.kind in TIMED_KINDS and witness.find("begin", script.name)):
                # craned passes no cancel on while it waits for the Prolog's companion.
                cancelled = trial.struck == "cancel" and not (plan.chained and witness.find("call", "Prolog"))
                yield script, script.hook == "Epilog" or not (trial.crashed or cancelled)


def wrong_drains(trial):
    scene, plan = trial.scene, trial.plan
    culprits = dict(_culprits(trial))
    craneds = trial.failed_companions if plan.door == CRANED else []
    for hook in craneds:  # only a job with no extern step to ask has its scripts' failure left to craned
        has_no_extern = trial.struck in ("drop", *KILLS_OF_THE_EXTERN)
        if not (has_no_extern and any(script.hook == hook for script in culprits)):
            yield f"the {hook}'s companion failed, for which craned drains the node"
    if plan.number:  # its scripts never fail
        yield from _ran_on_a_drained_node(trial)
        return
    for reason in scene.drains:
        if not any(str(trial.path(script)) in reason for script in culprits):
            yield f"the node was drained, though no such script really failed: {reason}"
    if plan.has(*DISKS) and len(scene.drains) > len(set(scene.drains)):
        yield f"cranectld was sent {len(scene.drains)} drains for {len(set(scene.drains))} reasons"
    cannot_be_kept = plan.door != CRANED and plan.has(READ_ONLY) and scene.troubled
    for script, certain in culprits.items():
        if certain and not (scene.drains or craneds or cannot_be_kept or scene.stuck):
            yield f"{script.name} failed and the node was not drained"
    if plan.chained and not craneds:
        yield from _released_early(trial, culprits)


def _released_early(trial, culprits):
    """craned gives the job's resources away when the Epilog's companion returns."""
    plan, witness = trial.plan, trial.witness
    if not (release := witness.find("release", "job")):
        return
    if "Epilog" in trial.timeouts:  # craned's is then short too, and covers only a first script that hangs
        if plan.of(*JOB_EPILOGS) != [plan.troubled_script] or trial.struck or plan.node_down:
            return
    elif any(at > release[0] for event in ("begin", "end") for at in witness.find(event, "Epilog")):
        yield "the job was released while its Epilog was still to run"
    failed = any(script.hook == "Epilog" for script in culprits)
    if failed and trial.scene.drains and not trial.drains_at_release:
        yield "the job was released before cranectld had its Epilog's drain"


def _ran_on_a_drained_node(neighbour):
    """Under craned, a job that comes during an Epilog waits for it, and does not start if it fails."""
    scene, witness = neighbour.scene, neighbour.witness
    if neighbour.plan.door != CRANED or scene.job.crashed or scene.plan.has(*DISKS):
        return
    failing = [script for script, _ in _culprits(scene.job) if script.hook == "Epilog"]
    began = [at for script in failing for at in scene.witness.find("begin", script.name)]
    if began and min(began) < witness.find("launch", "job")[0] and witness.find("begin", "task"):
        yield "it came during an Epilog that drained the node, and ran all the same"
