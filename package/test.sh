#!/bin/bash
# Usage: test.sh [PYTEST-ARGUMENT...]
# Builds the packages, and tries them in a minimal Debian root on a private node. Needs root.
# With no arguments it then unpacks the deb, and gives it those tests of craned's door that lean on front.c or on
# the interpreter.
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
PRIVATE_NODE_SHARE=$work CSUPERVISOR_TEST_PROGRAM=$work/root/usr/bin/csupervisor \
  integration/private-node.sh .venv/bin/python -m pytest -q \
  integration/test_craned_{companions,crun,fallback,recovery,shells,startup,template,worker}.py
