#!/bin/busybox sh
# shellcheck shell=dash
# Process 1 of the guest that guest.sh boots. /mode and /command come from guest.sh.
/bin/busybox --install -s /bin
set -e
mode=$(cat /mode)
while read -r module; do insmod "/mod/$module"; done </modules

p9=trans=virtio,version=9p2000.L,msize=512000
mount -t 9p -o $p9,ro,cache=loose host /lower
mount -t tmpfs tmpfs /rw
mkdir /rw/upper /rw/work
mount -t overlay -o lowerdir=/lower,upperdir=/rw/upper,workdir=/rw/work overlay /new

mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t bpf bpf /new/sys/fs/bpf
mount -t devtmpfs devtmpfs /new/dev
mount -t tmpfs -o mode=755 tmpfs /new/run
mkdir -p /new/dev/pts /new/dev/shm /new/run/guest /new/out
mount -t devpts -o gid=5,mode=620,ptmxmode=666 devpts /new/dev/pts
mount -t tmpfs tmpfs /new/dev/shm
mount -t 9p -o $p9 status /new/run/guest
mount -t 9p -o $p9 out /new/out
ln -s /proc/self/fd /new/dev/fd
ln -s fd/0 /new/dev/stdin
ln -s fd/1 /new/dev/stdout
ln -s fd/2 /new/dev/stderr

cgroups=/new/sys/fs/cgroup
case $mode in
  v1)
    mount -t tmpfs -o mode=755 tmpfs $cgroups
    for controller in cpu,cpuacct cpuset memory devices freezer blkio pids; do
      mkdir $cgroups/$controller
      mount -t cgroup -o $controller cgroup $cgroups/$controller
    done
    ln -s cpu,cpuacct $cgroups/cpu
    ln -s cpu,cpuacct $cgroups/cpuacct
    ;;
  v2)
    mount -t cgroup2 cgroup2 $cgroups
    sed 's/[^ ]*/+&/g' $cgroups/cgroup.controllers >$cgroups/cgroup.subtree_control
    ;;
esac
ip link set lo up
hostname localhost
stty -onlcr

cp /command /bin/busybox /new/run/
cat >/new/run/main <<'END'
# Through a pipe, so that the command sees no terminal.
/run/busybox mkfifo /run/output
/run/busybox cat /run/output &
/bin/bash /run/command </dev/null >/run/output 2>&1
echo $? >/run/guest/status
/run/busybox sleep 0.3
/run/busybox stty -echo </dev/console # returns when the output has drained
/run/busybox reboot -f
END
case $mode in v1 | v2) exec switch_root /new /run/busybox sh /run/main ;; esac

# Empty directories hide the host's enabled services, mounts and generators.
for directory in etc/systemd lib/systemd/system-generators; do
  mount -t tmpfs -o mode=755 tmpfs /new/$directory
done
units=/new/etc/systemd/system
mkdir $units
for unit in sysinit basic sockets; do
  printf '[Unit]\nDefaultDependencies=no\n' >$units/$unit.target
  for wanted in /new/lib/systemd/system/"$unit".target.wants/*; do
    case ${wanted##*/} in
      dbus.socket | systemd-journald*) ;;
      *) ln -sf /dev/null "$units/${wanted##*/}" ;;
    esac
  done
done
cat >$units/guest.service <<'END'
[Unit]
Requires=dbus.service systemd-logind.service
After=dbus.service systemd-logind.service
[Service]
ExecStart=/run/busybox sh /run/main
StandardOutput=file:/dev/console
END
mkdir -p /new/etc/selinux
echo SELINUX=disabled >/new/etc/selinux/config
rm -f /new/.dockerenv /new/etc/machine-id
tr -d - </new/proc/sys/kernel/random/uuid >/new/etc/machine-id
exec switch_root /new /lib/systemd/systemd --unit=guest.service --show-status=no
