#!/bin/bash
# Usage: guest.sh v1|v2|systemd-v1|systemd-v2 COMMAND [ARG...]
#
# Runs COMMAND as root, in this directory, on the distribution's kernel under QEMU. The guest has only
# cgroup v1 (cpu and cpuacct together) or only v2, with or without systemd as process 1. It sees the host's
# files, and its writes vanish with it. It has no network. The exit status is COMMAND's, or 125 if there is none.
#
#   TIMEOUT   seconds, or 30m, 4h; 0 for none (600)
#   SMP, MEM  CPUs (1) and MiB (2048)
#   ACCEL     tcg, or kvm where that works (tcg)
#   OUT       a host directory, writable at /out
#   CACHE     where the kernel is kept (~/.cache/csupervisor-guest)
#
# PATH, CI, PYTEST_ADDOPTS and CSUPERVISOR_* are passed in.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")

die() {
  echo "guest.sh: $*" >&2
  exit 125
}

[ $# -ge 2 ] || die "usage: guest.sh v1|v2|systemd-v1|systemd-v2 COMMAND [ARG...]"
mode=$1
shift
# Without address randomisation QEMU reuses its translation of libc from one process to the next.
kernel_args="console=ttyS0 quiet loglevel=0 panic=-1 norandmaps mitigations=off init_on_alloc=0"
kernel_args+=" cryptomgr.notests no_timer_check apparmor=0 selinux=0 audit=0 ${KERNEL_ARGS:-}"
case $mode in
  v1) ;;
  systemd-v1) kernel_args+=" systemd.unified_cgroup_hierarchy=0 systemd.legacy_systemd_cgroup_controller=1" ;;
  v2 | systemd-v2) kernel_args+=" cgroup_no_v1=all" ;;
  *) die "the mode is v1, v2, systemd-v1 or systemd-v2, not $mode" ;;
esac
[ "$(uname -m)" = x86_64 ] || die "the guest runs the host's programs, so the host must be x86_64"
for program in qemu-system-x86_64 busybox cpio; do
  command -v $program >/dev/null || die "$program is missing; as root, run scripts/setup.sh test"
done

accel=${ACCEL:-tcg}
cache=${CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/csupervisor-guest}
mkdir -p "$cache"
(
  flock 9
  [ -e "$cache/base.cpio" ] || "$here/guest-kernel.sh" "$cache" >&2
) 9>"$cache/lock" || die "cannot get a kernel"

# The guest forgets what it compiles, and compiles some fifteen times slower than the host.
python=$here/../.venv/bin/python
[ ! -x "$python" ] || "$python" -m compileall -qq "$here"/../{csupervisor,cgroup,integration,tests} || true

run=$(mktemp -d)
qemu=
trap '[ -z "$qemu" ] || { kill "$qemu"; wait "$qemu"; } 2>/dev/null || true; rm -rf "$run"' EXIT
out=${OUT:-$run/out}
mkdir -p "$run/initrd" "$run/status" "$out"
install -m 755 "$here/guest-init.sh" "$run/initrd/init"
echo "$mode" >"$run/initrd/mode"
{
  echo "export HOME=/root LANG=C.UTF-8 PYTHONUNBUFFERED=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1"
  [ "$accel" != tcg ] || echo "export CSUPERVISOR_TEST_EMULATED=1"
  for name in PATH CI PYTEST_ADDOPTS "${!CSUPERVISOR_@}"; do
    [ -z "${!name:-}" ] || printf 'export %s=%q\n' "$name" "${!name}"
  done
  # Other users run the clone's programs too, wherever it is.
  directory=$here
  while directory=${directory%/*} && [ -n "$directory" ]; do printf 'chmod a+x %q\n' "$directory"; done
  printf 'cd %q && exec' "$PWD"
  printf ' %q' "$@"
} >"$run/initrd/command"
{
  cat "$cache/base.cpio"
  (cd "$run/initrd" && find . | cpio -o -H newc --quiet)
} >"$run/initrd.cpio"

[ "$accel" = tcg ] && cpu=qemu64 || cpu=host
timeout --foreground -k 5 "${TIMEOUT:-600}" qemu-system-x86_64 \
  -accel "$accel" -cpu "${CPU:-$cpu}" -smp "${SMP:-1}" -m "${MEM:-2048}" \
  -nodefaults -display none -nic none -no-reboot -serial stdio \
  -kernel "$cache/kernel" -initrd "$run/initrd.cpio" -append "$kernel_args" \
  -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
  -virtfs "local,path=$run/status,mount_tag=status,security_model=none" \
  -virtfs "local,path=${out//,/,,},mount_tag=out,security_model=none" </dev/null &
qemu=$!
wait $qemu && ended=0 || ended=$?
qemu=
[ "$ended" != 124 ] || die "the guest was still running after TIMEOUT=${TIMEOUT:-600}"
[ -s "$run/status/status" ] || die "the guest gave no exit status; KERNEL_ARGS=loglevel=7 shows its console"
exit "$(<"$run/status/status")"
