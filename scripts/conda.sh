#!/bin/bash
# Installs the product on conda-forge's newest CPython, in build/conda. Delete that to get a newer one.
# That Python lacks os.pidfd_open and os.memfd_create, and is how an old distribution gets 3.11 or newer.
set -euo pipefail
cd "$(dirname "$0")/.."
prefix=$PWD/build/conda

[ -x "$prefix/bin/pip" ] || micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge python pip
"$prefix/bin/python" -m pip install --quiet --disable-pip-version-check --root-user-action ignore \
  --config-settings editable_mode=compat -e .
"$prefix/bin/python" -m compileall -q csupervisor cgroup
"$prefix/bin/python" -VV
