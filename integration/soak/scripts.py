"""The text of a plan's hooks and tasks. Each tells the witness when it begins, as whom, and when it ends."""

from ..standins import EMULATED, HOME
from .plan import CPU, MEMORY, TIMED_KINDS

STRETCH = 4 if EMULATED else 1
UGLY = "\x1b[2J\x07"  # in job names and hook output; it must reach no log, reason or terminal as it is
SMALL_MEMORY, SMALL_CPU, FEW_PIDS = 50 << 20, 0.02 * STRETCH, 6
LONGEST_FREEZE = 1.6 * STRETCH

TIMEOUTS = {"punctual": 1.2, CPU: 2.5}
HOOKS = {
    "ok": "",
    "slow": "sleep {seconds}",
    "flood": "yes | head -c 1500000; yes | head -c 200000 >&2",
    "daemon": "setsid sleep 600 & note daemon $!",
    "punctual": "sleep 0.15",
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
    "overrun-memory": "note end; exec dd if=/dev/zero of=/dev/null bs=200M count=1 iflag=fullblock",
    "fill-tmpfs": f"note end; exec dd if=/dev/zero of={HOME}/ballast bs=256k count=800",
    "exhaust-pids": "sh -c 'for _ in 1 2 3 4 5 6 7 8; do sleep 600 & done' 2>&-; pause {seconds}",
    "overstay": "setsid sleep 600 & sleep 600",
    "wait": "setsid sleep 600 & sleep 600",
}


def preamble(name, fifo):
    return f"""PATH=/usr/bin:/bin
note() {{ echo "$1 {name} ${{SOAK_STEP:--}} ${{CRANE_PROCID:--}} ${{*:2}}" >{fifo}; }}
pause() {{ read -rt $1 <>{fifo}.silent; }}  # needs no fork
for fd in /proc/$$/fd/*; do [ -e $fd ] && fds+=,${{fd##*/}}; done
printf -v groups ,%s "${{GROUPS[@]}}"
note begin $UID,$EUID ${{groups#,}} ${{fds#,}}
"""


def _fill(body, seconds):
    return body.format(seconds=seconds, pause=0.05 * STRETCH)


def hook(script, hostility, fifo):
    kind = hostility if script.kind == "greedy" else script.kind
    timeout = script.seconds if kind in TIMED_KINDS else TIMEOUTS.get(kind)
    header = f"#CHOOK --timeout {timeout * STRETCH:g}\n" if timeout else ""
    body = _fill(HOOKS[kind], script.seconds)
    if script.only_task is not None:
        body = f"if [ $CRANE_PROCID = {script.only_task} ]; then {body}; fi"
    return f"{header}{preamble(script.name, fifo)}{body}\nnote end 0"


def tasks(step, fifo):
    cases = "".join(
        f"{number})\n{_fill(TASKS[task.kind], task.seconds)}\nnote end; exit {task.status};;\n"
        for number, task in enumerate(step.tasks)
    )
    return f"{preamble('task', fifo)}echo output\ncase $CRANE_PROCID in\n{cases}esac"


def allocation(plan, commands, fifo):
    """alloc's command. `commands` has the shell line of each step."""
    steps = "".join(
        f'(export SOAK_STEP={number}; {command} & echo "spawn step {number} - $!" >{fifo}\n'
        f' wait $!; echo "result step {number} - $?" >{fifo}) {"&" if plan.side_by_side else ""}\n'
        for number, command in commands.items()
    )
    return f"{preamble('command', fifo)}{steps}wait; note end; exit {plan.status}"
