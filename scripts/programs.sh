#!/bin/bash
# Usage: programs.sh openmpi5|mpich5|frameworks...
# Installs programs that the tests run, from conda-forge, each in build/NAME. Delete that to get newer ones.
set -euo pipefail
cd "$(dirname "$0")/.."

for name; do
  case $name in
    openmpi5) packages=('openmpi=5' mpi4py) ;;
    mpich5) packages=('mpich=5' mpi4py) ;;
    frameworks) packages=(pytorch-cpu lightning jax 'jaxlib=*=cpu*') ;;
    *) echo "programs.sh: nothing is named $name" >&2; exit 2 ;;
  esac
  if [ ! -e "build/$name/installed" ]; then
    rm -rf "build/$name"
    micromamba create --quiet --yes --prefix "$PWD/build/$name" --override-channels --channel conda-forge \
      python=3.12 "${packages[@]}"
    touch "build/$name/installed"
  fi
done
