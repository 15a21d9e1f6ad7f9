#!/bin/bash
# Usage: setup.sh run|package|integration|cluster|test
# Installs what is missing, and nothing when run again: Debian packages (as root) and .venv.
#   run           the product
#   package       also what builds the deb and the rpm, except micromamba
#   integration   also the development tools, and the programs that integration/ calls
#   cluster       what integration does, and ssh. Not sshd, whose package would start a server
#   test          what package and integration do, shellcheck, mmdebstrap, and what the QEMU guests need
set -euo pipefail
cd "$(dirname "$0")/.."

packages=(python3 python3-venv python3-dev gcc libc6-dev libcap-dev ca-certificates)
for_integration=(iproute2 openssl xauth util-linux procps locales)
for_integration+=(strace perl-base e2fsprogs mount) # for disks that fail and processes that fork
for_integration+=(busybox-static libseccomp2 iptables bindfs fuse3) # for containers
for_integration+=(openmpi-bin libopenmpi-dev mpich libmpich-dev libpmix2 libpmi2-0 python3-mpi4py)
for_packages=(binutils rpm)
for_guests=(qemu-system-x86 cpio kmod xz-utils zstd systemd dbus dbus-user-session)
case ${1:-} in
  run) extras=() ;;
  package) extras=(); packages+=("${for_packages[@]}") ;;
  integration) extras=(dev); packages+=("${for_integration[@]}") ;;
  cluster) extras=(dev); packages+=("${for_integration[@]}" openssh-client) ;;
  test) extras=(dev); packages+=("${for_integration[@]}" "${for_packages[@]}" "${for_guests[@]}" shellcheck mmdebstrap) ;;
  *) echo "usage: $0 run|package|integration|cluster|test" >&2; exit 2 ;;
esac

say() { echo "setup: $*" >&2; }

apt_install() {
  local package missing=()
  if ! command -v apt-get >/dev/null; then
    say "no apt-get here; assuming the equivalents of: $*"
    return
  fi
  for package; do
    [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  if [ $EUID != 0 ]; then
    say "not root, so skipping: apt-get install ${missing[*]}"
    return
  fi
  say "installing ${missing[*]}"
  apt-get -qq update || say "some package lists could not be updated"
  DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0 \
    install --no-install-recommends "${missing[@]}" >/dev/null
}

# The system's comes first: other users cannot run an interpreter under root's home.
find_python() {
  local python
  for python in ${PYTHON:+"$PYTHON"} /usr/bin/python3 /usr/bin/python3.1[1-9] python3 python3.1{1..9}; do
    if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$python"
      return
    fi
  done
  return 1
}

# Debian keeps ensurepip in python3-venv, which only root can install. Anyone can download pip's wheel.
make_venv_without_ensurepip() (
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  "$1" -m venv --clear --without-pip .venv
  mkdir -p "$scratch/lists/partial"
  apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch")
  "${apt[@]}" update 2>/dev/null || true
  (cd "$scratch" && "${apt[@]}" download python3-pip-whl && dpkg-deb -x ./*.deb .)
  wheel=$(echo "$scratch"/usr/share/python-wheels/pip-*.whl)
  .venv/bin/python "$wheel/pip" install --quiet --no-index "$wheel"
)

make_venv() {
  local python
  # Ubuntu 22.04's python3 is 3.10.
  find_python >/dev/null || apt_install python3.11 python3.11-venv python3.11-dev || true
  python=$(find_python) || { say "no Python 3.11 or newer found; name one in PYTHON"; exit 1; }
  say "making .venv from $python"
  if "$python" -c 'import ensurepip' 2>/dev/null; then
    "$python" -m venv --clear .venv
  else
    make_venv_without_ensurepip "$python"
  fi
}

can_build_prctl() {
  local include
  include=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
  printf '#include <Python.h>\n#include <sys/capability.h>\n' |
    "${CC:-gcc}" -E -I"$include" - >/dev/null 2>&1
}

apt_install "${packages[@]}"
[[ -x .venv/bin/python && -x .venv/bin/pip ]] || make_venv

if can_build_prctl; then
  extras+=(prctl)
elif [ "${CI:-}" = true ]; then
  say "python-prctl needs gcc, python3-dev and libcap-dev, and CI skips nothing"
  exit 1
else
  say "skipping python-prctl, which needs gcc, python3-dev and libcap-dev; libc is called through ctypes"
fi

wanted=.$(IFS=,; echo "${extras[*]:+[${extras[*]}]}")
stamp="${extras[*]} in $PWD from $(cat pyproject.toml bin/* | cksum)"
installed=$(cat .venv/installed 2>/dev/null || true)
if [[ $installed != "$stamp" && $installed != "dev ${stamp# }" ]]; then
  say "pip install -e '$wanted'"
  # The compat mode is one line in a .pth file. The default's import hook slows every interpreter start.
  .venv/bin/python -m pip install --quiet --disable-pip-version-check --use-pep517 \
    --config-settings editable_mode=compat -e "$wanted"
  echo "$stamp" >.venv/installed
fi
.venv/bin/python -m compileall -q csupervisor cgroup

if [[ $1 != run && $1 != package ]] && ! integration/containers/fetch.sh .venv/containerd; then
  say "no containerd could be fetched, so its tests will skip"
  [ "${CI:-}" != true ]
fi
