#!/bin/bash
# Usage: runtime.sh DIRECTORY
# Makes the packages' own Python from the two lock files:
#   DIRECTORY/tools      all of it, with pip and an old glibc, for building
#   DIRECTORY/shipped    what goes to /usr/lib/csupervisor
#   DIRECTORY/licences   those of what is shipped
set -euo pipefail
umask 022
here=$(dirname "$(readlink -f "$0")")
tools=$1/tools shipped=$1/shipped licences=$1/licences
oldest_glibc=2.28 # Rocky 8's

rm -rf "$tools" "$shipped" "$licences"
mapfile -t specs < <(sed "/^#/d; s/@MACHINE@/$(uname -m | sed s/x86_64/64/)/" "$here/conda.lock")
# Paths that are compiled in, such as OpenSSL's for its config, must be the installed ones, which only root can write.
micromamba create --quiet --yes --prefix "$tools" --relocate-prefix /usr/lib/csupervisor --always-copy --no-pyc \
  --override-channels --channel conda-forge --no-deps "${specs[@]}" >/dev/null
python=("$tools/bin/python3" -I)
version=$("${python[@]}" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
stdlib=lib/python$version

mkdir -p "$shipped/bin" "$shipped/lib" "$licences"
cp -L "$tools/bin/python3" "$shipped/bin/python3"
cp -r "$tools/$stdlib" "$shipped/$stdlib"
(
  cd "$shipped/$stdlib"
  rm -rf site-packages config-* curses dbm distutils ensurepip idlelib lib2to3 pydoc_data sqlite3 test tkinter turtle* \
    unittest venv lib-dynload/{_crypt,_curses,_sqlite3,_test,_tkinter,_xx,_ctypes_test,nis,readline,xx}*
)
# With this file Python ignores its variables and imports no `site`, however it is started.
printf '../%s\n' "$stdlib" "$stdlib/lib-dynload" lib/packages >"$shipped/bin/python3._pth"

# shellcheck disable=SC2016  # $ORIGIN is for the dynamic linker
CC=gcc LDSHARED='gcc -shared' CFLAGS="-O2 -I$tools/include" LDFLAGS="-L$tools/lib"' -Wl,-rpath,$ORIGIN/..' \
  "${python[@]}" -m pip install --quiet --root-user-action=ignore --no-deps --no-compile --no-build-isolation \
  --no-cache-dir --platform "manylinux_${oldest_glibc/./_}_$(uname -m)" --platform "manylinux2014_$(uname -m)" \
  --target "$shipped/lib/packages" --requirement "$here/pip.lock"
rm -rf "$shipped/lib/packages/bin"

binaries() { find "$shipped" -type f \( -name python3 -o -name '*.so' -o -name '*.so.*' \) -exec "$@" {} +; }
for _ in 1 2; do # libraries, and then theirs
  for library in $(binaries objdump -p | awk '$1 == "NEEDED" { print $2 }' | sort -u); do
    [ ! -e "$tools/lib/$library" ] || cp -L "$tools/lib/$library" "$shipped/lib/"
  done
done
strip "$shipped/bin/python3" "$shipped/$stdlib"/lib-dynload/*.so
needed=$(binaries objdump -p | grep -oP '\bGLIBC_\K[0-9.]+' | sort -V | tail -n 1)
if ! printf '%s\n' "$needed" "$oldest_glibc" | sort -CV; then
  echo "runtime.sh: the result needs glibc $needed, not $oldest_glibc; build it on an older system" >&2
  exit 1
fi

find "$shipped" -name __pycache__ -prune -exec rm -r {} +
"${python[@]}" -m compileall -q --invalidation-mode unchecked-hash -s "$shipped" -p /usr/lib/csupervisor "$shipped/lib"

"${python[@]}" - "$tools/conda-meta" "$licences" <<'PYTHON'
import json, pathlib, shutil, sys

for file in pathlib.Path(sys.argv[1]).glob("*.json"):
    package = json.loads(file.read_text())
    if package["name"].partition("_")[0] not in ("packaging", "pip", "setuptools", "sysroot", "kernel-headers"):
        shutil.copytree(f"{package['extracted_package_dir']}/info/licenses", f"{sys.argv[2]}/{package['name']}")
PYTHON
