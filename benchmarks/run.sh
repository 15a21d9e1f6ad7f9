#!/bin/bash
# Usage: run.sh [--help] [OPTION...] [SECTION...]
# Installs the tree, and the commit of --baseline, under build/bench as a user would, and measures those
# copies in a private node. With --packages it builds and unpacks the deb there too.
# Needs root, and the .venv that `scripts/setup.sh integration` makes.
set -euo pipefail
cd "$(dirname "$0")/.."
top=$PWD/build/bench
unset PYTHONDONTWRITEBYTECODE PYTHONPYCACHEPREFIX

archive_tree() {
  local name others=()
  for name in '.?*' '*.egg-info' benchmarks build dist docs examples integration package tests; do
    others+=(--exclude "./$name")
  done
  tar -c --exclude __pycache__ --no-wildcards-match-slash "${others[@]}" .
}

# Remakes the venv if WANTED differs from what it was made for.
make_venv() {
  [ "$(cat "$home/venv/made-for" 2>/dev/null)" != "$1" ] || return 0
  "$python" -m venv --clear "$home/venv"
  pip_install "$home/source$extra"
  echo "$sources" >"$home/venv/sources"
  echo "$1" >"$home/venv/made-for"
}

pip_install() {
  echo "bench: pip install $*" >&2
  "$home/venv/bin/python" -m pip install --quiet --disable-pip-version-check --use-pep517 --compile "$@" >&2
}

# Usage: install_into DIRECTORY COMMAND..., where COMMAND prints the sources as a tar archive.
install_into() {
  local home=$1 python extra sources
  python=$(readlink -f .venv/bin/python)
  extra=
  if .venv/bin/python -c 'import prctl' 2>/dev/null; then extra='[prctl]'; fi
  # pip builds in place and never prunes build/lib, so it is given a fresh copy.
  rm -rf "$home/source"
  mkdir -p "$home/source"
  "${@:2}" | tar -x -C "$home/source"
  sources=$(cd "$home/source" && find . -type f -print0 | sort -z | xargs -0 cksum | cksum)
  make_venv "$python $extra $home $(cksum <"$home/source/pyproject.toml")"
  if [ "$(<"$home/venv/sources")" != "$sources" ]; then
    pip_install --force-reinstall --no-deps "$home/source"
    echo "$sources" >"$home/venv/sources"
  fi
}

case " $* " in *" -h "* | *" --help "*) exec .venv/bin/python -m benchmarks --help ;; esac

baseline='' previous=''
for argument; do
  [ "$previous" != --baseline ] || baseline=$argument
  [[ $argument != --baseline=* ]] || baseline=${argument#*=}
  previous=$argument
done
if [ -n "$baseline" ] && ! commit=$(git rev-parse -q --verify --end-of-options "$baseline^{commit}"); then
  echo "bench: --baseline: this repository has no commit $baseline" >&2
  exit 2
fi

# Held to the end: a second run would replace the installation, and spoil the figures.
mkdir -p "$top"
exec 9>"$top/lock"
flock -n 9 || { echo "bench: waiting for another run to end" >&2 && flock 9; }
install_into "$top/tree" archive_tree
programs=(--program "$top/tree/venv/bin/csupervisor")
if [ -n "$baseline" ]; then
  install_into "$top/baseline" git archive "$commit"
  programs+=(--baseline-program "$top/baseline/venv/bin/csupervisor")
fi
if [[ " $* " == *" --packages "* ]]; then
  rm -rf "$top/packages"
  package/build.sh "$top/packages" >&2
  dpkg-deb --extract "$top"/packages/*.deb "$top/packages/root"
  programs+=(--packaged-program "$top/packages/root/usr/bin/csupervisor")
fi
integration/private-node.sh .venv/bin/python -m benchmarks "${programs[@]}" "$@" 9>&-
