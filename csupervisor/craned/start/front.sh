# The front, once it has a worker: the pid that craned moves, freezes, polls and kills. It does nothing.
# Its stdin is its socket to the worker, and its arguments are the command that recovers from the worker's death.
# shellcheck shell=sh
read -r status && exit "$status"

# The job's limits may leave no room for that command, and craned is about to sweep its cgroup.
for file in /sys/fs/cgroup/*/tasks /sys/fs/cgroup/csupervisor/hooks/cgroup.procs; do
  [ -e "$file" ] && echo 0 >"$file"
done
"$@" &
kill -KILL $$
