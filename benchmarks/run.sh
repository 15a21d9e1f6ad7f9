#!/bin/bash
# Usage: run.sh [--help] [OPTION...] [MEASURE...]
# Installs the tree into build/bench/venv as a user would, and measures that copy in a private node.
# Needs root, and the .venv that `scripts/setup.sh integration` makes.
set -euo pipefail
cd "$(dirname "$0")/.."
home=$PWD/build/bench
unset PYTHONDONTWRITEBYTECODE PYTHONPYCACHEPREFIX

# pip builds in place and never prunes build/lib, so it is given a fresh copy.
copy_tree() {
  local name others=()
  for name in '.?*' '*.egg-info' benchmarks build dist docs examples integration tests; do
    others+=(--exclude "./$name")
  done
  rm -rf "$home/source"
  mkdir "$home/source"
  tar -c --exclude __pycache__ --no-wildcards-match-slash "${others[@]}" . | tar -x -C "$home/source"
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

install_tree() {
  python=$(readlink -f .venv/bin/python)
  extra=
  if .venv/bin/python -c 'import prctl' 2>/dev/null; then extra='[prctl]'; fi
  copy_tree
  sources=$(cd "$home/source" && find . -type f -print0 | sort -z | xargs -0 cksum | cksum)
  make_venv "$python $extra $home $(cksum <pyproject.toml)"
  if [ "$(<"$home/venv/sources")" != "$sources" ]; then
    pip_install --force-reinstall --no-deps "$home/source"
    echo "$sources" >"$home/venv/sources"
  fi
}

case " $* " in *" -h "* | *" --help "*) exec .venv/bin/python -m benchmarks --help ;; esac

# Held to the end: a second run would replace the installation, and spoil the figures.
mkdir -p "$home"
exec 9>"$home/lock"
flock -n 9 || { echo "bench: waiting for another run to end" >&2 && flock 9; }
install_tree
integration/private-node.sh .venv/bin/python -m benchmarks --program "$home/venv/bin/csupervisor" "$@" 9>&-
