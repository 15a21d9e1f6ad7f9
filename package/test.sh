#!/bin/bash
# Usage: test.sh [PYTEST-ARGUMENT...]
# Builds the packages, and tries them in a minimal Debian root on a private node. Needs root.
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
