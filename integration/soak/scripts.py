"""The text of a plan's hooks and tasks. Each tells the witness when it begins, as whom, and when it ends."""

import os
import sys

from ..standins import EMULATED, HOME, V2
from ..standins.probes import SCRATCH
from .plan import (
    BYSTANDER,
    CPU,
    FLAKY,
    HINDERED_KINDS,
    HOARD,
    HUNG,
    MEMORY,
    STALL,
    TASK_HOOKS,
    TIMED_KINDS,
    USER_HOOKS,
)
from .witness import FIFO

STRETCH = 4 if EMULATED else 1
UGLY = "\x1b[2J\x07"  # in job names and hook output; it must reach no log, reason or terminal as it is
SMALL_MEMORY, SMALL_CPU = 50 << 20, 0.02 * STRETCH
LONGEST_FREEZE = 1.6 * STRETCH
PRIVATE_DIRS = {"tmp": "/tmp", "shm": "/dev/shm"}
MARK = "soak-mark-"  # and a job's number, or "node": a file that says whose a directory is

HUNG_TIMEOUT = 2 * STRETCH  # the config's, since a script that does not answer cannot name its own
UNIT_PIDS = 32
MOUNT, MOUNT_SOCKET = "/var/soak-mount", "/var/crane/mount.sock"

# It says when it is first refused, and then takes every pid that comes free. Without a limit it stops at 64.
HOARDER = """perl -e '$| = 1; $SIG{{TERM}} = "IGNORE"; while ($n < 64) {{
    if (!defined($pid = fork)) {{ print "refused\\n" if !$said++; select undef, undef, undef, {pause} }}
    elsif ($pid) {{ $n++ }} else {{ close STDOUT; sleep 600; exit }} }}'"""
# It is handed the mount's device, and leaves a process that takes every request and answers none.
STALLER = f"""{os.path.realpath(sys.executable)} -ISc 'import os, socket
with socket.socket(socket.AF_UNIX) as soak:
    soak.connect("{MOUNT_SOCKET}")
    os.dup2(socket.recv_fds(soak, 1, 1)[1][0], 0)
os.set_blocking(0, True)
os.fork() or os.execlp("dd", "dd", "bs=1M", "of=/dev/null")'"""
# These add to the facts of a first line. None forks, since a job may have no pids left.
MARKS = f"""marks() {{ local IFS=, found=($2/{MARK}*); [ -e "$found" ] || found=(); facts+=" $1=${{found[*]##*-}}"; }}
"""
LIMITS = f"""read -rd '' limits </proc/$$/limits; [[ $limits =~ open\\ files\\ +([0-9]+)\\ +([0-9]+) ]]
facts+=" nofile=${{BASH_REMATCH[1]}},${{BASH_REMATCH[2]}} pids="
while IFS=: read -r _ controller group && [ "$controller" != "{"" if V2 else "pids"}" ]; do :; done </proc/$$/cgroup
while [ "$group" ]; do
  file=/sys/fs/cgroup/$controller$group/pids.max group=${{group%/*}}
  [ -e $file ] && read -r most <$file && facts+=$most,
done
"""
SAVE = "trap 'note term; pause {save}; note saved; saved=1' TERM; note ready; until [ $saved ]; do pause {pause}; done"

TIMEOUTS = {"punctual": 1.2, CPU: 2.5, "lists": 1.2}
HOOKS = {
    "ok": "",
    "slow": "sleep {seconds}",
    "flood": "yes | head -c 1500000; yes | head -c 200000 >&2",
    "daemon": "setsid sleep 600 & note daemon $!",
    FLAKY: f'[ -e "{SCRATCH}/$job $who" ] || {{{{ : >"{SCRATCH}/$job $who"; note retry; exit 4; }}}}',
    "punctual": "sleep 0.15",
    # bash would try again for 15 s. The first argument is the line that says that all went well.
    "forks": f"""exec sh -c '/bin/true && echo "$1" >{FIFO}' sh "$job end $who 0\"""",
    "lists": f"ls {MOUNT} 2>&-",
    # The two kinds of greedy. One needs more than the job has, and less than a TaskEpilog's second run gets.
    MEMORY: "dd if=/dev/zero of=/dev/null bs=54M count=1 iflag=fullblock status=none || exit 9",
    CPU: f"until read -ra stat </proc/$$/stat; ((stat[13] + stat[14] >= {8 * STRETCH**2})); do :; done",
    "fail": f"echo '{UGLY}broken' >&2; note end 3; exit 3",
    "signal": "note end 143; kill -TERM $$",
    "hang": "setsid sleep 600 & sleep 600",
    "hang-then-succeed": "trap 'exit 0' TERM; sleep 600 & wait; exit 0",
    "endless-flood": "while :; do yes | head -c 300000; sleep {pause}; done",
    "ignore-term": "trap '' TERM; sleep 600",
}
TASKS = {
    "exit": "",
    "forbidden-output": "",
    "signal": "note end; kill -USR1 $$",
    "linger": "sleep {seconds}",
    "fork": "for _ in 1 2 3 4; do (: & sleep 600) & done",
    "orphan": "(trap '' TERM; setsid sleep 600 &); (env -i sleep 600 &); sleep 0.02",
    "respawn": "again() {{ sleep {pause}; again & }}; again",
    "defy": "(trap '' HUP INT TERM; set -m; again() {{ pause {pause}; again & }}; again & again &) 2>&-",
    HOARD: f"read -r said < <(exec {HOARDER}); note hoard $said",
    STALL: f"{STALLER} && note stall",
    "stay": f"read -r <{FIFO}.gate-$job",
    "overrun-memory": "note end; exec dd if=/dev/zero of=/dev/null bs=200M count=1 iflag=fullblock",
    "fill-tmpfs": f"note end; exec dd if=/dev/zero of={HOME}/ballast bs=256k count=800",
    "exhaust-pids": "sh -c 'for _ in 1 2 3 4 5 6 7 8; do sleep 600 & done' 2>&-; note forked $?; pause {seconds}",
    "overstay": "setsid sleep 600 & sleep 600",
    "save": SAVE,
    "save-and-stay": f"{SAVE}; while :; do pause 600; done",
    BYSTANDER: f"pause {15 * STRETCH}",
    "wait": "setsid sleep 600 & sleep 600",
}


def _confinement(plan, hook):
    """The lines with which a script finds out what it is held to."""
    settings, lines = plan.settings, ""
    if hook == "Epilog" and settings.private_base:
        return f'{MARKS}marks tmp "$CRANE_JOB_TMP"\n'
    if hook not in ("task", *TASK_HOOKS):
        return ""
    if settings.private_base:
        lines += MARKS
        for key, directory in PRIVATE_DIRS.items():
            lines += f"marks {key} {directory}; : >{directory}/{MARK}$job\n"
    return lines + (LIMITS if settings.nofile or settings.pids else "")


def preamble(plan, name, edition=1):
    others = "user_jobs=$CRANE_USER_OTHER_JOBS node_jobs=$CRANE_NODE_OTHER_JOBS"
    return f"""PATH=/usr/bin:/bin job={plan.number} who="{name} ${{SOAK_STEP:--}} ${{CRANE_PROCID:--}}"
note() {{ echo "$job $1 $who ${{*:2}}" >{FIFO}; }}
pause() {{ read -rt $1 <>{FIFO}.silent; }}  # needs no fork
for fd in /proc/$$/fd/*; do [ -e $fd ] && fds+=,${{fd##*/}}; done
printf -v groups ,%s "${{GROUPS[@]}}"
{_confinement(plan, name.partition(".")[0])}
note begin pid=$$ uids=$UID,$EUID groups=${{groups#,}} fds=${{fds#,}} edition={edition} {others} $facts
"""


def _fill(body, seconds):
    return body.format(seconds=seconds, pause=0.05 * STRETCH, save=0.2 * STRETCH)


def _header(plan, script, kind):
    timeout = script.seconds if kind in TIMED_KINDS else TIMEOUTS.get(kind, 60 if plan.has(*HUNG) else 0)
    rules = f" --timeout {timeout * STRETCH:g}" if timeout else ""
    if kind in HINDERED_KINDS.values() and script.hook not in USER_HOOKS:  # so that a wrong verdict shows
        rules += " --on-failure drain"
    rules += " --retries 1" if kind == FLAKY else ""
    rules += f" --undoes {plan.number}-{script.undoes}" if script.undoes else ""
    return rules and f"#CHOOK{rules}\n"


def hook(plan, script, *, edition=1, only_job=None):
    """A script in a directory that all jobs share does nothing for any job but `only_job`."""
    kind = plan.hostility if script.kind == "greedy" else script.kind
    guard = f"[ $CRANE_JOB_ID = {only_job} ] || exit 0\n" if only_job else ""
    body = _fill(HOOKS[kind], script.seconds)
    if script.only_task is not None:
        body = f"if [ $CRANE_PROCID = {script.only_task} ]; then {body}; fi"
    return f"{_header(plan, script, kind)}{guard}{preamble(plan, script.name, edition)}{body}\nnote end 0"


def tasks(plan, step):
    cases = "".join(
        f"{number})\n{_fill(TASKS[task.kind], task.seconds)}\nnote end; exit {task.status};;\n"
        for number, task in enumerate(step.tasks)
    )
    return f"{preamble(plan, 'task')}echo output\ncase $CRANE_PROCID in\n{cases}esac"


def allocation(plan, commands):
    """alloc's command. `commands` has the shell line of each step."""
    steps = "".join(
        f'(export SOAK_STEP={number}; {command} & echo "$job spawn step {number} - $!" >{FIFO}\n'
        f' wait $!; echo "$job result step {number} - $?" >{FIFO}) {"&" if plan.side_by_side else ""}\n'
        for number, command in commands.items()
    )
    return f"{preamble(plan, 'command')}{steps}wait; note end; exit {plan.status}"
