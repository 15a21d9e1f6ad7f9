# The front, once it has a worker: the pid that craned moves, freezes, polls and kills. It does nothing.
# Its stdin is its socket to the worker. It has no environment, since a variable such as TMOUT could end it.
# Its arguments are the variables of the command that recovers from the worker's death, and then that command.
# A worker that outlives an upgrade starts its spare fronts from the new file, so keep taking the old arguments.
# shellcheck shell=sh disable=SC2163
read -r status && exit "$status"

# The job's limits may leave no room for that command, and craned is about to sweep its cgroup.
for file in /sys/fs/cgroup/*/tasks /sys/fs/cgroup/csupervisor/hooks/cgroup.procs; do
  [ -e "$file" ] && echo 0 >"$file"
done
while [ "${1#/}" = "$1" ]; do
  export "$1"
  shift
done
"$@" &
kill -KILL $$
