#!/bin/bash
# Usage: build-box.sh FILE.box
# Builds a libvirt box from Debian 12's packages, for a machine that cannot download one.
# Like the standard box it boots through GRUB into systemd. It also holds everything that
# provisioning installs, so the guest needs no network.
# Needs root, and the packages that run.sh installs. Env: MIRROR
set -euo pipefail
box=$(realpath "${1:?usage: build-box.sh FILE.box}")
cd "$(dirname "$0")/../.."
work=$(mktemp -d)
trap 'rm -rf --one-file-system "$work"' EXIT
chmod 755 "$work"
root=$work/root
gigabytes=8

install_system() {
  local packages=(
    linux-image-cloud-amd64 grub-pc systemd-sysv udev dbus dbus-user-session libpam-systemd
    openssh-server sudo rsync qemu-guest-agent ca-certificates
  )
  git ls-files -z --cached --others --exclude-standard | tar -cf "$work/tree.tar" --null -T -
  # The host's certificates and names are lent to pip, in case it reaches its index through a proxy.
  # shellcheck disable=SC2016
  unshare --mount mmdebstrap --variant=minbase --include="${packages[*]}" \
    --customize-hook='mkdir "$1/vagrant"' \
    --customize-hook="tar-in $work/tree.tar /vagrant" \
    --customize-hook='upload /etc/ssl/certs/ca-certificates.crt /tmp/host.crt' \
    --customize-hook='upload /etc/hosts /etc/hosts' \
    --customize-hook='chroot "$1" sh -ec "
      export PATH=/usr/sbin:/usr/bin PIP_CERT=/tmp/host.crt REQUESTS_CA_BUNDLE=/tmp/host.crt
      cd /vagrant
      scripts/setup.sh integration
      .venv/bin/pip download --quiet --dest /var/cache/wheels setuptools wheel
      rm -rf /root/.cache
      find . -mindepth 1 -maxdepth 1 ! -name .venv -exec rm -r {} +"' \
    bookworm "$root" ${MIRROR:+"$MIRROR"}
  printf '[global]\nno-index = true\nfind-links = /var/cache/wheels\n' >"$root/etc/pip.conf"
}

configure_system() {
  echo localhost >"$root/etc/hostname"
  echo '127.0.0.1 localhost' >"$root/etc/hosts"
  : >"$root/etc/resolv.conf"
  echo 'LABEL=root / ext4 defaults 0 0' >"$root/etc/fstab"
  # Vagrant waits for an address even on an interface that leads nowhere.
  printf '[Match]\nType=ether\n[Network]\nDHCP=ipv4\nLinkLocalAddressing=ipv4\n' \
    >"$root/etc/systemd/network/dhcp.network"
  chroot "$root" systemctl --quiet enable systemd-networkd
  chroot "$root" systemctl --quiet mask systemd-networkd-wait-online apt-daily.timer apt-daily-upgrade.timer

  chroot "$root" useradd --create-home --shell /bin/bash vagrant
  echo 'vagrant ALL=(ALL) NOPASSWD: ALL' >"$root/etc/sudoers.d/vagrant"
  # Vagrant's well-known public key, which it replaces at the first login.
  install -D -m 600 "$(dpkg -L vagrant | grep -m1 '/keys/vagrant\.pub$')" "$root/home/vagrant/.ssh/authorized_keys"
  chroot "$root" chown -R vagrant: /home/vagrant
}

# GRUB is written by hand, because grub-install wants a block device.
write_disk() {
  local disk=$work/disk.raw grub=$root/usr/lib/grub/i386-pc
  local options="console=ttyS0 quiet mitigations=off init_on_alloc=0 cryptomgr.notests" # for an emulated CPU
  printf 'GRUB_TIMEOUT=0\nGRUB_TERMINAL=console\nGRUB_CMDLINE_LINUX="%s"\n' "$options" >"$root/etc/default/grub"
  mkdir -p "$root/boot/grub"
  cp -r "$grub" "$root/boot/grub/"
  printf 'linux /vmlinuz root=LABEL=root %s\ninitrd /initrd.img\nboot\n' "$options" >"$root/boot/grub/grub.cfg"
  chroot "$root" grub-mkimage -O i386-pc -p '(hd0,msdos1)/boot/grub' -o /boot/grub/i386-pc/core.img \
    biosdisk part_msdos ext2
  cat "$grub/boot.img" "$root/boot/grub/i386-pc/core.img" >"$disk"
  truncate -s "${gigabytes}G" "$disk"
  echo 'start=2048, type=83, bootable' | sfdisk --quiet --wipe never "$disk"
  mke2fs -qF -t ext4 -L root -d "$root" -E offset=$((1024 * 1024)) "$disk" "$((gigabytes * 1024 - 1))M"
  qemu-img convert -O qcow2 "$disk" "$work/box.img"
}

install_system
configure_system
write_disk
echo "{\"provider\": \"libvirt\", \"format\": \"qcow2\", \"virtual_size\": $gigabytes}" >"$work/metadata.json"
tar -cf "$box" -C "$work" metadata.json box.img
