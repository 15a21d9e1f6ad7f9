#!/bin/bash
# Usage: test.sh [PYTEST-ARGUMENT...]
# Builds the packages, and tries them in a minimal Debian root on a private node. Needs root.
# With no arguments it then unpacks the deb, and gives it the tests that lean on its C program or on its interpreter.
# With CSUPERVISOR_TEST_PACKAGES set, it takes them from that directory instead.
set -euo pipefail
cd "$(dirname "$0")/.."

cache=${XDG_CACHE_HOME:-$HOME/.cache}/csupervisor
export CSUPERVISOR_TEST_ROOT=$cache/bookworm-essential.tar
mkdir -p "$cache"
if [ ! -e "$CSUPERVISOR_TEST_ROOT" ]; then
  mmdebstrap --quiet --variant=essential --skip=chroot/mount --format=tar bookworm "$CSUPERVISOR_TEST_ROOT.$$"
  mv "$CSUPERVISOR_TEST_ROOT.$$" "$CSUPERVISOR_TEST_ROOT"
fi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
[ -n "${CSUPERVISOR_TEST_PACKAGES:-}" ] || package/build.sh "$work"
export CSUPERVISOR_TEST_PACKAGES=${CSUPERVISOR_TEST_PACKAGES:-$work}
PRIVATE_NODE_SHARE=$CSUPERVISOR_TEST_PACKAGES:$cache \
  integration/private-node.sh .venv/bin/python -m pytest -q package/test_packages.py "$@"
[ $# = 0 ] || exit 0

chmod 755 "$work" # for the jobs' users
dpkg-deb --extract "$CSUPERVISOR_TEST_PACKAGES"/*.deb "$work/root"
tests=(integration/test_craned_{companions,crun,fallback,recovery,shells,startup,task_hooks,tasks,template,worker}.py)
tests+=(integration/test_{changing_hooks,hung_mounts,inheritance}.py tests/test_run_{cancel,terminal}.py)
mkdir "$work/claims"
nodes=()
for _ in 1 2 3; do # which share the tests
  PRIVATE_NODE_SHARE=$work CSUPERVISOR_TEST_CLAIMS=$work/claims CSUPERVISOR_TEST_PROGRAM=$work/root/usr/bin/csupervisor \
    integration/private-node.sh .venv/bin/python -m pytest -q "${tests[@]}" >"$work/log.${#nodes[@]}" 2>&1 &
  nodes+=($!)
done
status=0
for node in "${nodes[@]}"; do wait "$node" || status=1; done
cat "$work"/log.*
exit $status
