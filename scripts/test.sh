#!/bin/bash
# Usage: test.sh SUITE...
#        CRANE=PREFIX test.sh cluster [PYTEST-ARGUMENT...]
# Runs the suites of docs/testing.md, and ends with a line for each. A suite that cannot run on this machine is
# skipped with the reason; with CI=true that is a failure, unless only micromamba is missing.
# shellcheck disable=SC2317  # suites are called by name
set -uo pipefail
cd "$(dirname "$0")/.." || exit
PATH=$PWD/.venv/bin:$PATH:/usr/sbin:/sbin
unset PYTHONDONTWRITEBYTECODE

pytest=(.venv/bin/python -m pytest -q)
on_node=(integration/private-node.sh "${pytest[@]}")
# Of craned's door, what leans on the interpreter: starting, TLS, signals, terminals and recovery.
door=(integration/test_craned_{calls,crun,fallback,recovery,runinjob,startup,tasks}.py)

sweeps=(integration/test_{failed_calls,power_cuts}.py)

suite_lint() { ruff check && ruff format --check && lint-imports --no-cache; }
suite_types() { mypy; }
suite_unit() { "${pytest[@]}" -n $((2 * $(nproc))) tests; }
suite_host() { share 4 host_node; } # A node takes one test at a time, and most tests wait.
suite_sweeps() { share 4 sweeps_node; }
suite_conda() { scripts/conda.sh && share 4 conda_node; }
suite_mpi() { scripts/programs.sh openmpi5 mpich5 && share 2 mpi_node; }
suite_cluster() { share "${CLUSTERS:-4}" cluster_node; }
suite_package() { package/test.sh; }
suite_v2() { share 2 v2_guest; }    # An emulated guest keeps one core busy.
suite_v2-lengthy() { share 2 lengthy_v2_guest; }
suite_systemd-v1() { under_systemd v1; }
suite_systemd-v2() { under_systemd v2 integration/systemd/test_{scope,containers}.py; }

suite_v1() {
  local marks=v1_guest
  [ ! -e /sys/fs/cgroup/cgroup.controllers ] || marks+=" or kernel" # The host suite has not met v1.
  marked_in_guest v1 "$marks"
}

# Usage: under_systemd v1|v2 [FILE...]
under_systemd() {
  in_guest "systemd-$1" "${pytest[@]}" --noconftest integration/systemd/test_restart.py "${@:2}" &&
    "${pytest[@]}" --noconftest integration/systemd/test_poweroff.py -k "$1"
}

host_node() {
  PRIVATE_NODE_SHARE=$1 CSUPERVISOR_TEST_CLAIMS=$1 "${on_node[@]}" integration "${sweeps[@]/#/--ignore=}"
}

sweeps_node() { PRIVATE_NODE_SHARE=$1 CSUPERVISOR_TEST_CLAIMS=$1 "${on_node[@]}" "${sweeps[@]}"; }

cluster_node() {
  PRIVATE_NODE_SHARE=$1 CSUPERVISOR_TEST_CLAIMS=$1 "${on_node[@]}" integration/cluster --crane "$CRANE" "${options[@]}"
}

conda_node() {
  PRIVATE_NODE_SHARE=$1 CSUPERVISOR_TEST_CLAIMS=$1 CSUPERVISOR_TEST_PROGRAM=$PWD/build/conda/bin/csupervisor \
    "${on_node[@]}" "${door[@]}"
}

# The mpi4py programs, and the tests that run ranks.c, built with conda-forge's libraries.
mpi_node() {
  PRIVATE_NODE_SHARE=$1 CSUPERVISOR_TEST_CLAIMS=$1 OMPI_CC=gcc MPICH_CC=gcc LD_RUN_PATH=$PWD/build/mpich5/lib \
    CSUPERVISOR_TEST_OPENMPI=$PWD/build/openmpi5/bin/mpicc CSUPERVISOR_TEST_MPICH=$PWD/build/mpich5/bin/mpicc \
    "${on_node[@]}" integration/programs tests/test_mpi.py integration/test_{mpi_nodes,craned_mpi}.py \
    -k "mpi4py or openmpi or open_mpi or mpich or pinned"
}

v2_guest() { OUT=$1 CSUPERVISOR_TEST_CLAIMS=/out marked_in_guest v2 "kernel and not lengthy"; }
lengthy_v2_guest() { OUT=$1 CSUPERVISOR_TEST_CLAIMS=/out marked_in_guest v2 "kernel and lengthy"; }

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

# Usage: marked_in_guest v1|v2 MARKS
marked_in_guest() {
  local files selection=(-m "($2) and not (native or tree)")
  # The guest then imports only the files that it needs, which pytest has already compiled.
  mapfile -t files < <("${pytest[@]}" --collect-only "${selection[@]}" integration tests | sed -n 's/::.*//p' | uniq)
  [ ${#files[@]} -gt 0 ] && in_guest "$1" "${on_node[@]}" "${selection[@]}" "${files[@]}"
}

in_guest() { TIMEOUT=${TIMEOUT:-1800} integration/guest.sh "$@"; }

# Prints why the suite cannot run here, if it cannot.
obstacle() {
  case $1 in lint | types | unit) return ;; esac
  if [ $EUID != 0 ]; then
    echo "needs root"
  elif [[ $1 == host || $1 == sweeps || $1 == cluster || $1 == conda || $1 == mpi || $1 == package ]]; then
    integration/private-node.sh true 2>&1 | tail -n 1
  elif [ "$(uname -m)" != x86_64 ]; then
    echo "the guests need an x86_64 host"
  fi
}

run() {
  local reason started=$SECONDS verdict
  reason=$(obstacle "$1")
  if [[ $1 == conda || $1 == mpi || $1 == package ]] && ! command -v micromamba >/dev/null; then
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

suites=("$@") options=()
[ "${1:-}" != cluster ] || suites=(cluster) options=("${@:2}")
[ $# -gt 0 ] || { echo "usage: test.sh SUITE..." >&2; exit 2; }
for suite in "${suites[@]}"; do
  declare -F "suite_$suite" >/dev/null || { echo "test.sh: no suite is named $suite" >&2; exit 2; }
done
results=$(mktemp -d)
trap 'rm -rf "$results"' EXIT

# Usage: side_by_side SUITE... Runs those of them that were asked for.
side_by_side() {
  local suite
  for suite; do
    [[ " ${suites[*]} " != *" $suite "* ]] || run "$suite" 2>&1 | sed -u "s/^/$suite: /" &
  done
  wait
}

# Each line keeps about two cores busy.
side_by_side lint types
side_by_side unit host cluster
side_by_side v2
side_by_side sweeps
side_by_side v2-lengthy
side_by_side conda package
side_by_side mpi
side_by_side v1 systemd-v1 systemd-v2

echo
status=0
for suite in "${suites[@]}"; do
  verdict=$(cat "$results/$suite" 2>/dev/null || echo "FAILED: did not finish")
  printf '%-10s %s\n' "$suite" "$verdict"
  [[ $verdict != FAILED* ]] || status=1
done
exit $status
