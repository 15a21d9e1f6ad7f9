"""What a step costs: `make bench ARGS="[OPTION...] [MEASURE...]"`, with `--help` for the options.

Each round takes every measure from every subject in turn, and the order of the subjects rotates. The floor
is taken before each sample. A figure is the median of its samples, unless its row says "worst". Every
sample has a job of its own, starts on a settled node, and counts only if its tasks and hooks all ran.

Where each span starts and ends
-------------------------------
floor   From just before `python -I -S -c pass` is spawned until it has exited. The interpreter is the one
        beside the measured csupervisor. Everything is spawned alike, by vfork and exec.
step    A batch script of `true`, with a TaskProlog and a TaskEpilog, in a job whose extern step is Running.
        Both spans start just before the spawn. "Ready" ends when `SupervisorReady` has been read. The whole
        step ends when the supervisor has been reaped; `ExecuteStep` is sent as soon as Starting arrives.
        The CPU time is that of the supervisor and all that it reaped.
        Slurm: `srun true` in an existing allocation, from spawn to exit.
launch  With a TaskProlog, once the supervisor has reported Starting and gone quiet. From just before
        `ExecuteStep` is sent until the first command of the bash script reads the clock. As under craned,
        that call is the first, so the span includes making the connection.
status  With a TaskEpilog, once the task runs and the supervisor has gone quiet. From the script's last
        command, which reads the clock, until craned's handler is entered with Completing.
run     `csupervisor run -- true` or `srun true`, with no hooks, from spawn to exit. Each makes a job.
wide    The same with 100 tasks, each with a TaskEpilog that sleeps for 0.1 s.
scale   `wide` with 100 tasks and then with 1,000. Commands start with a soft limit of 1,024 open files.
idle    A job with a RunInJob Epilog, and a step with both task hooks whose task sleeps. One second after all
        is quiet, the context switches of all threads are counted over --idle-seconds. Memory is read
        afterwards: Rss, and Private_Clean plus Private_Dirty, of smaps_rollup. The watcher is whatever
        else the extern supervisor keeps running. Slurm: the step's slurmstepd.
tight   A job of 64 MiB and 0.1 CPU, to which both supervisors are charged from the moment they are ready.
        The step has both task hooks. Each supervisor is sent `CheckStatus` as soon as it has been moved,
        which is the earliest that craned could call it. A call is timed from sending to its answer. The
        job ran if both steps ended Completed, within craned's limit of 2 s for exiting.

The hooks are /bin/sh scripts that append a byte to a file. Slurm gets them in slurm.conf, and contains its
tasks in cgroups too. In a private node, what is written under /tmp and /var stays in memory, so no figure
includes waiting for a disk.
"""
