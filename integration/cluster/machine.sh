#!/bin/bash
# Usage: machine.sh NAME
#
# Inside a private node, and in new mount, UTS and IPC namespaces: becomes the compute node NAME, prints a line,
# and waits for its stdin to end. The node has its own cgroups, config.yaml, /dev/shm and daemons' directories.
# It shares the processes, the loopback network and all other files.
set -euo pipefail
name=$1

if [ "${2:-}" != --in-cgroups ]; then
  if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    mkdir "/sys/fs/cgroup/$name"
    echo $$ >"/sys/fs/cgroup/$name/cgroup.procs"
  else
    # craned refuses a hybrid host.
    ! mountpoint -q /sys/fs/cgroup/unified || umount /sys/fs/cgroup/unified
    for top in $(findmnt -nl -t cgroup -o TARGET); do
      mkdir "$top/$name"
      for file in cpuset.cpus cpuset.mems; do [ ! -e "$top/$file" ] || cat "$top/$file" >"$top/$name/$file"; done
      echo $$ >"$top/$name/cgroup.procs"
    done
  fi
  exec unshare --cgroup "$0" "$name" --in-cgroups
fi

if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
  umount /sys/fs/cgroup
  mount -t cgroup2 cgroup2 /sys/fs/cgroup
  mkdir /sys/fs/cgroup/init.scope
  echo $$ >/sys/fs/cgroup/init.scope/cgroup.procs
  sed 's/[^ ]*/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
else
  findmnt -nl -t cgroup -o TARGET,FS-OPTIONS | while read -r top options; do
    umount "$top"
    [[ $options != *name=* ]] || options+=,none
    mount -t cgroup -o "$options" cgroup "$top"
  done
fi

echo "$name" >/proc/sys/kernel/hostname
mount --bind "/etc/crane/$name.yaml" /etc/crane/config.yaml
for directory in /tmp/crane /var/crane/craned /var/crane/supervisor /var/lib/csupervisor /run/csupervisor; do
  mkdir -p "$directory"
  mount -t tmpfs -o mode=755 tmpfs "$directory"
done
chmod 700 /var/lib/csupervisor /run/csupervisor
mount -t tmpfs -o size=64M tmpfs /dev/shm

echo ready
read -r _ || true
