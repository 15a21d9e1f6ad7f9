#!/bin/bash
# Usage: suite.sh v1|v2 [PYTEST-ARG...]
# Runs integration/ inside the Vagrant machine of that name, or the paths that are given.
# An emulated machine runs by default only tests that lean on the kernel and on how it was booted.
set -euo pipefail
cd "$(dirname "$0")/../.."
machine=${1:?usage: suite.sh v1|v2 [PYTEST-ARG...]}
shift

mounted=$(findmnt -n -t cgroup,cgroup2 -o FSTYPE | sort -u | xargs)
case $machine:$mounted in
  v1:cgroup | v2:cgroup2) ;;
  *) echo "suite.sh: $machine should have only cgroup $machine, and has: $mounted" >&2; exit 1 ;;
esac
tests=(integration)
if [ "$(systemd-detect-virt)" = qemu ]; then # with KVM the answer is "kvm"
  export CSUPERVISOR_TEST_EMULATED=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
  tests=(
    integration/test_{cgroup_package,local_cgroups}.py
    integration/test_craned_{cgroups,devices,worker}.py
    integration/test_containers.py::test_a_container_is_held_to_its_steps_limits
    integration/test_craned_mpi.py::test_the_pmix_server_runs_in_the_job_as_the_user
  )
  sysctl -q kernel.randomize_va_space=0 # as in guest.sh
fi
[[ " $*" != *" integration"* ]] || tests=()

status=0
integration/private-node.sh .venv/bin/python -m pytest -q "${tests[@]}" "$@" || status=$?
# These need the machine's own systemd, which a private node hides.
if [ "$machine" = v2 ] && [ $# = 0 ]; then
  .venv/bin/python -m pytest -q --noconftest integration/systemd/test_scope.py || status=$?
fi
exit $status
