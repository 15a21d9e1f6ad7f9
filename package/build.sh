#!/bin/bash
# Usage: build.sh [DIRECTORY]
# Writes a deb and an rpm for this machine's architecture, by default to dist/. Needs no root.
set -euo pipefail
umask 022
repository=$(dirname "$(dirname "$(readlink -f "$0")")")
mkdir -p "${1:-$repository/dist}"
out=$(readlink -f "${1:-$repository/dist}")
cd "$repository"

for program in micromamba gcc objdump dpkg-deb rpmbuild; do
  command -v $program >/dev/null || { echo "build.sh: $program is not installed; see docs/install.md" >&2; exit 1; }
done

runtime=${XDG_CACHE_HOME:-$HOME/.cache}/csupervisor/runtime-$(cat package/{*.lock,runtime.sh} | sha256sum | cut -c-16)
mkdir -p "$runtime"
(
  flock 9
  [ -e "$runtime/done" ] || { package/runtime.sh "$runtime" && touch "$runtime/done"; }
) 9>"$runtime/lock"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root home=$work/root/usr/lib/csupervisor doc=$work/root/usr/share/doc/csupervisor
mkdir -p "$work/source" "$root"/usr/{bin,lib/systemd/system/multi-user.target.wants} "$doc"
cp -a "$runtime/shipped" "$home"

cp -r bin cgroup csupervisor pyproject.toml README.md "$work/source"
"$runtime/tools/bin/python3" -I -m pip install --quiet --root-user-action=ignore --no-index --no-deps --no-compile \
  --no-build-isolation --no-cache-dir --target "$work/built" "$work/source"
rm -r "$work/built/bin" "$work"/built/*.dist-info/{direct_url.json,RECORD}
"$home/bin/python3" -m compileall -q --invalidation-mode unchecked-hash -s "$work/built" \
  -p /usr/lib/csupervisor/lib/packages "$work/built"
cp -r "$work"/built/* "$home/lib/packages"
# The interpreter's path has no version in it: a running step starts it again to recover, whatever is installed by then.
ln -s python3 "$home/bin/csupervisor"
sed 1d bin/csupervisor >"$home/main.py"
install bin/csupervisor-{prolog,epilog} "$root/usr/bin"
sysroot=$(echo "$runtime"/tools/*-conda-linux-gnu/sysroot) # of the oldest glibc that the packages run on
gcc -O2 -s -Wall -Wextra -Werror -D_FORTIFY_SOURCE=2 -fstack-protector-strong -Wl,-z,relro,-z,now --sysroot "$sysroot" \
  -B "$sysroot/usr/lib64" -o "$root/usr/bin/csupervisor" package/native/*.c
# A supervisor finds it here. Under pip there is no such file.
cp "$root/usr/bin/csupervisor" "$home/lib/packages/csupervisor/procs/csupervisor"

cp package/csupervisor-recover.service "$root/usr/lib/systemd/system"
ln -s ../csupervisor-recover.service "$root/usr/lib/systemd/system/multi-user.target.wants"
cp -r README*.md CHANGELOG.md docs examples "$doc"
cp -r "$runtime/licences" "$doc/third-party"
"$home/bin/python3" package/manual.py "$root/usr/share"
chmod -R u=rwX,go=rX "$root"

version=$("$home/bin/python3" -c 'import csupervisor; print(csupervisor.__version__)')
fill() {
  sed -e "s/@VERSION@/$version/; s/@ARCHITECTURE@/$(dpkg --print-architecture)/; s/@KIB@/$(du -sk "$root" | cut -f1)/" "$1"
}

fill package/csupervisor.spec >"$work/csupervisor.spec"
rpmbuild --quiet -bb --define "_topdir $work/rpm" --define "_rpmdir $out" --define "staged $root" \
  --define "_sourcedir $repository/package" "$work/csupervisor.spec"

mkdir "$root/DEBIAN"
fill package/control >"$root/DEBIAN/control"
install package/after-install.sh "$root/DEBIAN/postinst"
install package/before-removal.sh "$root/DEBIAN/prerm"
dpkg-deb --root-owner-group -Zgzip -z6 --build "$root" "$out" >/dev/null
ls "$out"/csupervisor[-_]"$version"-*
