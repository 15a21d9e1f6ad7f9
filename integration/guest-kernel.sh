#!/bin/bash
# Usage: guest-kernel.sh DIRECTORY
# Downloads the distribution's kernel, without installing it, and leaves in DIRECTORY what guest.sh boots:
# "kernel", and "base.cpio" with busybox and the modules for the root file system.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
cache=$(realpath "${1:?usage: guest-kernel.sh DIRECTORY}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# Package lists of our own: the machine's may be absent, or name a kernel that the mirror has dropped.
mkdir -p lists/partial
apt=(-qq -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)")
apt-get "${apt[@]}" update 2>update.log || true

depends() { apt-cache "${apt[@]}" depends "$@" 2>/dev/null | awk '/Depends: linux-(image|modules|binary)-[0-9]/ {print $2}'; }
# Debian's name, then Ubuntu's, whose modules come in a package of their own.
image=$(depends linux-image-amd64 || true)
[ -n "$image" ] || image=$(depends linux-image-virtual || true)
[ -n "$image" ] || { cat update.log >&2; echo "guest-kernel.sh: apt knows no kernel package" >&2; exit 1; }
# shellcheck disable=SC2046,SC2086
apt-get "${apt[@]}" download $image $(depends $image)
for package in ./*.deb; do dpkg-deb -x "$package" root; done
[ -e root/lib ] || ln -s usr/lib root/lib
version=$(ls root/lib/modules)
depmod -b root "$version"

# QEMU boots the bare ELF image too, which saves seconds of emulated decompression.
python3 - "root/boot/vmlinuz-$version" >kernel <<'END'
import lzma, sys
image = open(sys.argv[1], "rb").read()
start = 512 * (image[0x1F1] + 1) + int.from_bytes(image[0x248:0x24C], "little")
if image.startswith(b"\xfd7zXZ\0", start):
    image = lzma.LZMADecompressor().decompress(image[start:])
sys.stdout.buffer.write(image)
END

mkdir -p initrd/{bin,mod,dev,lower,rw,new}
cp "$(command -v busybox)" initrd/bin/
modprobe -d root -S "$version" -a --show-depends virtio_pci 9pnet_virtio 9p overlay |
  awk '$1 == "insmod" && !seen[$2]++ {print $2}' |
  while read -r module; do
    name=$(basename "${module%.ko*}")
    case $module in
      *.xz) xz -dc "$module" ;;
      *.zst) zstd -qdc "$module" ;;
      *) cat "$module" ;;
    esac >"initrd/mod/$name"
    echo "$name"
  done >initrd/modules
(cd initrd && find . | cpio -o -H newc --quiet) >base.cpio

# base.cpio marks the cache as complete, so it arrives last and whole.
mv kernel "$cache/"
mv base.cpio "$cache/base.new"
mv "$cache/base.new" "$cache/base.cpio"
