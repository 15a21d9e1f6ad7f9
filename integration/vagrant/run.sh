#!/bin/bash
# Usage: run.sh v1|v2 [PYTEST-ARG...]
# Brings the Vagrant machine of that name up, and runs suite.sh in it.
# By default it needs only root and Debian: it emulates, with a box and a libvirt of its own, and cleans up.
# If CSUPERVISOR_BOX names a box, it uses the caller's Vagrant and provider as they are.
set -euo pipefail
cd "$(dirname "$0")/../.."
PATH=$PATH:/usr/sbin:/sbin

packages=(vagrant vagrant-libvirt libvirt-daemon libvirt-daemon-driver-qemu qemu-system-x86 qemu-utils)
packages+=(openssh-client rsync iproute2 mmdebstrap e2fsprogs fdisk git python3)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/csupervisor/vagrant

say() { echo "vagrant: $*" >&2; }
die() { say "$*"; exit 1; }

suite() { vagrant ssh "$1" -c "sudo /vagrant/integration/vagrant/suite.sh ${*@Q}"; }

install_packages() {
  local package missing=()
  for package in "${packages[@]}"; do
    [ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
  done
  [ ${#missing[@]} -gt 0 ] || return 0
  say "installing ${missing[*]}"
  apt-get -qq update || say "some package lists could not be updated"
  DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 -o Dpkg::Use-Pty=0 \
    install --no-install-recommends "${missing[@]}" >/dev/null
}

# The guest has no network, so a change to what it installs needs a new box.
box_name() {
  python3 - <<'END' | cat - integration/vagrant/build-box.sh integration/containers/fetch.sh scripts/setup.sh | sha256sum | cut -c-16
import tomllib
file = tomllib.load(open("pyproject.toml", "rb"))
print(file["build-system"], file["project"]["dependencies"], file["project"]["optional-dependencies"])
END
}

# Copies the tree and the box to $work, since the user nobody may be unable to read them where they are.
prepare() {
  local box
  box=$cache/$(box_name).box
  mkdir -p "$cache" "$work/tree" "$work/run"
  (
    flock 9
    if [ ! -e "$box" ]; then
      say "building $box"
      integration/vagrant/build-box.sh "$cache/unfinished"
      rm -f "$cache"/*.box
      mv "$cache/unfinished" "$box"
    fi
    VAGRANT_HOME=$work/.vagrant.d VAGRANT_CWD=$work vagrant box add --name local "$box" >/dev/null
  ) 9>"$cache/lock"
  git -c "safe.directory=$PWD" ls-files -z --cached --others --exclude-standard |
    rsync --archive --from0 --files-from=- --ignore-missing-args . "$work/tree"
  chown -R nobody: "$work"
}

# Runs as nobody, and as process 1 of namespaces with only a loopback device. libvirt and QEMU end with this shell.
with_private_libvirt() {
  virtlogd --daemon
  libvirtd --daemon
  vagrant up --no-tty "$1"
  suite "$@"
}

with_callers_vagrant() {
  command -v vagrant >/dev/null || die "CSUPERVISOR_BOX needs Vagrant, rsync, and libvirt or VirtualBox"
  say "the machine will stay up; 'vagrant destroy $1' removes it"
  vagrant up "$1"
  vagrant rsync "$1"
  vagrant provision --provision-with setup "$1"
  suite "$@"
}

if [ "${1:-}" = --private ]; then
  with_private_libvirt "${@:2}"
  exit
fi
[[ ${1:-} == v[12] ]] || die "usage: run.sh v1|v2 [PYTEST-ARG...]"
if [ -n "${CSUPERVISOR_BOX:-}" ]; then
  with_callers_vagrant "$@"
  exit
fi

cat >&2 <<END
vagrant: This runs an emulated machine under a private libvirt, and removes both at the end.
  Packages  ${packages[*]}
  Time      5 to 10 minutes on two cores, and 3 more if the box must be built
  Space     2 GB of memory; 4.5 GB in ${TMPDIR:-/tmp} while it runs; 1.5 GB for the box, which stays in $cache
END
[[ $EUID = 0 && -e /etc/debian_version ]] ||
  die "that needs root and Debian. To use your own Vagrant instead, set CSUPERVISOR_BOX=debian/bookworm64"
export VAGRANT_CHECKPOINT_DISABLE=1
install_packages
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"; say "$1 ended after $SECONDS s. Only $cache is left"' EXIT
prepare
env -i -C "$work/tree" PATH=/usr/sbin:/usr/bin:/sbin:/bin LANG=C.UTF-8 USER=nobody HOME="$work" \
  XDG_RUNTIME_DIR="$work/run" XDG_CONFIG_HOME="$work/.config" XDG_CACHE_HOME="$work/.cache" \
  VAGRANT_CHECKPOINT_DISABLE=1 VAGRANT_DEFAULT_PROVIDER=libvirt CSUPERVISOR_BOX=local CSUPERVISOR_VAGRANT_EMULATE=1 \
  setpriv --pdeathsig KILL unshare --net --pid --mount-proc --kill-child sh -c 'ip link set lo up && exec "$@"' sh \
  setpriv --reuid=nobody --regid=nogroup --clear-groups --pdeathsig keep integration/vagrant/run.sh --private "$@"
