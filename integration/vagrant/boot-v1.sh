#!/bin/sh
# Makes systemd mount only cgroup v1 from the next boot on.
set -e
mkdir -p /etc/default/grub.d
cat >/etc/default/grub.d/cgroup-v1.cfg <<'END'
GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX systemd.unified_cgroup_hierarchy=0 systemd.legacy_systemd_cgroup_controller=1"
END
update-grub
