#!/bin/bash
# Usage: fetch.sh DIRECTORY
# Unpacks the distribution's containerd, runc and CNI plugins in DIRECTORY/stable, and on Debian the containerd
# of testing, which has user namespaces, in DIRECTORY/testing. Installing them instead would start a service,
# and would remove a Docker that has its own.
set -euo pipefail
target=$(realpath -m "${1:?usage: fetch.sh DIRECTORY}")
mkdir -p "$target"
work=$(mktemp -d -p "$target")
trap 'rm -rf "$work"' EXIT

# Usage: unpack NAME "PACKAGE..." [APT-OPTION...]
unpack() {
  local name=$1 packages=$2 here=$work/$1 package
  shift 2
  mkdir -p "$here/lists/partial"
  local apt=(apt-get -qq -o "Dir::State::Lists=$here/lists" -o "Dir::Cache=$here" -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" "$@" update 2>/dev/null || true
  # shellcheck disable=SC2086
  (cd "$here" && "${apt[@]}" "$@" download $packages) || return
  for package in "$here"/*.deb; do dpkg-deb -x "$package" "$here/root" || return; done
  mv "$here/root" "$target/$name"
}

[ -d "$target/stable" ] || unpack stable "containerd runc containernetworking-plugins"
if [ ! -d "$target/testing" ] && grep -qx ID=debian /etc/os-release; then
  # shellcheck disable=SC2016
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m 1 '/debian/$' || true)
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror testing main" >"$work/sources.list"
  unpack testing containerd -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=/dev/null ||
    echo "fetch.sh: no containerd from Debian testing, so its tests will skip" >&2
fi
# Id-mapped mounts take runc 1.2, and that of Debian testing takes a newer libc than a stable release has.
if [ -d "$target/testing" ] && [ ! -x "$target/testing/conda/bin/runc" ] && command -v micromamba >/dev/null; then
  micromamba create --quiet --yes --prefix "$target/testing/conda" --channel conda-forge 'runc>=1.2' >/dev/null ||
    echo "fetch.sh: no runc from conda-forge, so the tests of user namespaces will skip" >&2
fi
