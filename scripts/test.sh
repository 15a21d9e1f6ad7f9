#!/bin/bash
# Usage: test.sh [lint] [types] [unit] [host] [conda] [package] [v1] [v2] [systemd]
# Runs the named suites, or all, and ends with a line for each. A suite that cannot run on this machine is
# skipped with the reason; with CI=true that is a failure, unless only micromamba is missing.
# shellcheck disable=SC2317  # suites are called by name
set -uo pipefail
cd "$(dirname "$0")/.." || exit
PATH=$PWD/.venv/bin:$PATH:/usr/sbin:/sbin
unset PYTHONDONTWRITEBYTECODE

pytest=(.venv/bin/python -m pytest -q)
on_node=(integration/private-node.sh "${pytest[@]}")
# Of tests/, the promises that `run` and `alloc` keep with cgroups.
promises=(tests/test_{alloc,recovery,run_cancel,run_order,run_tasks}.py)
# Of craned's door, what leans on the interpreter: starting, TLS, signals, terminals and recovery.
door=(integration/test_craned_{calls,crun,fallback,recovery,runinjob,startup,tasks}.py)

suite_lint() { ruff check && ruff format --check && lint-imports --no-cache; }
suite_types() { mypy; }
suite_unit() { "${pytest[@]}" -n $((2 * $(nproc))) tests; }
suite_host() { share 4 host_node; } # A node takes one test at a time, and most tests wait.
suite_conda() { scripts/conda.sh && share 4 conda_node; }
suite_package() { package/test.sh; }
suite_v2() { share 2 v2_guest; }    # An emulated guest keeps one core busy.
suite_systemd() { in_guest systemd "${pytest[@]}" --noconftest integration/test_{systemd_scope,containers_systemd}.py; }

suite_v1() {
  local marks=v1_guest
  [ ! -e /sys/fs/cgroup/cgroup.controllers ] || marks="not native" # The host suite has not met v1.
  in_guest v1 "${on_node[@]}" -m "$marks" integration
}

host_node() { PRIVATE_NODE_SHARE=$1 CSUPERVISOR_TEST_CLAIMS=$1 "${on_node[@]}" integration; }

conda_node() {
  PRIVATE_NODE_SHARE=$1 CSUPERVISOR_TEST_CLAIMS=$1 CSUPERVISOR_TEST_PROGRAM=$PWD/build/conda/bin/csupervisor \
    "${on_node[@]}" "${door[@]}"
}

v2_guest() {
  OUT=$1 CSUPERVISOR_TEST_CLAIMS=/out in_guest v2 "${on_node[@]}" -m "not (native or tree)" integration "${promises[@]}"
}

# Usage: share COUNT FUNCTION. Runs so many at once, each given the directory in which they claim tests.
share() {
  local number pid pids=() status=0
  mkdir "$results/$2"
  for number in $(seq "$1"); do
    "$2" "$results/$2" >"$results/$2.$number" 2>&1 &
    pids+=($!)
  done
  for pid in "${pids[@]}"; do wait "$pid" || status=1; done
  cat "$results/$2".*
  return "$status"
}

in_guest() {
  # Leaves pytest's rewritten modules on disk, so that the guest does not have to compile them.
  "${pytest[@]}" --collect-only integration "${promises[@]}" >/dev/null
  TIMEOUT=${TIMEOUT:-3000} integration/guest.sh "$@"
}

# Prints why the suite cannot run here, if it cannot.
obstacle() {
  case $1 in lint | types | unit) return ;; esac
  if [ $EUID != 0 ]; then
    echo "needs root"
  elif [[ $1 == host || $1 == conda || $1 == package ]]; then
    integration/private-node.sh true 2>&1 | tail -n 1
  elif [ "$(uname -m)" != x86_64 ]; then
    echo "the guests need an x86_64 host"
  fi
}

run() {
  local reason started=$SECONDS verdict
  reason=$(obstacle "$1")
  if [[ $1 == conda || $1 == package ]] && ! command -v micromamba >/dev/null; then
    verdict="skipped: needs micromamba"
  elif [ -n "$reason" ]; then
    [ "${CI:-}" = true ] && verdict="FAILED: $reason" || verdict="skipped: $reason"
  else
    echo "== $1"
    "suite_$1" && verdict=passed || verdict=FAILED
    verdict+=" in $((SECONDS - started)) s"
  fi
  echo "$verdict" >"$results/$1"
}

suites=("$@")
[ $# -gt 0 ] || suites=(lint types unit host conda package v1 v2 systemd)
for suite in "${suites[@]}"; do
  declare -F "suite_$suite" >/dev/null || { echo "test.sh: no suite is named $suite" >&2; exit 2; }
done
results=$(mktemp -d)
trap 'rm -rf "$results"' EXIT

# The two short guests run side by side, after the others.
guests=()
for suite in "${suites[@]}"; do
  case $suite in v1 | systemd) guests+=("$suite") ;; *) run "$suite" ;; esac
done
for suite in "${guests[@]}"; do
  run "$suite" 2>&1 | sed -u "s/^/$suite: /" &
done
wait

echo
status=0
for suite in "${suites[@]}"; do
  verdict=$(cat "$results/$suite" 2>/dev/null || echo "FAILED: did not finish")
  printf '%-8s %s\n' "$suite" "$verdict"
  [[ $verdict != FAILED* ]] || status=1
done
exit $status
