#!/bin/bash
# Usage: suite.sh v1|v2 [PYTEST-ARG...]
# Runs integration/ inside the Vagrant machine of that name, or the paths that are given.
# An emulated machine runs by default only the files that lean on the kernel and on how it was booted.
set -euo pipefail
cd "$(dirname "$0")/../.."
machine=${1:?usage: suite.sh v1|v2 [PYTEST-ARG...]}
shift

mounted=$(findmnt -n -t cgroup,cgroup2 -o FSTYPE | sort -u | xargs)
case $machine:$mounted in
  v1:cgroup | v2:cgroup2) ;;
  *) echo "suite.sh: $machine should have only cgroup $machine, and has: $mounted" >&2; exit 1 ;;
esac
tests=(integration) marks=
if [ "$(systemd-detect-virt)" = qemu ]; then # with KVM the answer is "kvm"
  export CSUPERVISOR_TEST_EMULATED=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1
  marks="not native" tests=(integration/test_{cgroup_package,containers,gpus,local_cgroups}.py)
  tests+=(integration/test_craned_{cgroups,devices,mpi,upgrade,watching,worker}.py)
  sysctl -q kernel.randomize_va_space=0 # as in guest.sh
fi

scripts/setup.sh integration
status=0
integration/private-node.sh .venv/bin/python -m pytest -q -o "testpaths=${tests[*]}" -m "$marks" "$@" || status=$?
# These need the machine's own systemd, which a private node hides.
if [ "$machine" = v2 ] && [ $# = 0 ]; then
  .venv/bin/python -m pytest -q --noconftest integration/systemd/test_scope.py || status=$?
fi
exit $status
