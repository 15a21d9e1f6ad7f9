#!/bin/bash
# Usage: need-crane.sh PREFIX
# Exits 0 if the cluster suite can run with what is installed there, and otherwise says what it needs.
prefix=${1:-}
missing=()
for program in cranectld craned cfored cbatch crun calloc cattach ccancel cinfo cacct cacctmgr ccontrol ccon mongod; do
  PATH=$prefix/bin:$prefix/sbin:/usr/sbin:/usr/bin:/sbin:/bin command -v $program >/dev/null || missing+=("$program")
done
[[ -z $prefix || ${#missing[@]} -gt 0 ]] || exit 0

[ -z "$prefix" ] || echo "Not found in $prefix/bin, nor in /usr/bin: ${missing[*]}" >&2
cat >&2 <<'END'
The cluster suite needs root and an installed CraneSched: make test-cluster CRANE=PREFIX
  PREFIX/bin               cranectld, craned, cfored, Crane's commands and mongod; for the TLS tests, vault too
  PREFIX/lib or lib64      pam_crane.so, at any depth, for the ssh tests
Every user must be able to run them. See docs/testing.md.
END
exit 2
