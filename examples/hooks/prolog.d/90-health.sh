#!/bin/bash
# A Prolog that sends jobs away from a sick node. Its last message ends up in the drain reason.
# A hung file system hangs the check, so the timeout is part of it.
#CHOOK --timeout 20 --on-failure drain,requeue --outside-job
set -euo pipefail
export PATH=/usr/bin:/bin

mounts=(/) # add the shared file systems: (/ /home /opt/apps)
writable=(/tmp)
min_disk_mib=512 # in each writable directory
min_memory_mib=200

sick() {
    echo "$*" >&2
    exit 1
}

for directory in "${mounts[@]}"; do
    mountpoint -q -- "$directory" || sick "$directory is not mounted"
    stat -f -- "$directory" >/dev/null || sick "$directory does not answer"
done

for directory in "${writable[@]}"; do
    probe=$(mktemp -p "$directory" .health.XXXXXXXX) || sick "$directory is not writable"
    rm -f -- "$probe"
    free=$(df -Pm -- "$directory" | awk 'NR == 2 {print $4}')
    ((free >= min_disk_mib)) || sick "$directory has $free MiB free, below $min_disk_mib"
done

free=$(awk '/^MemAvailable:/ {print int($2 / 1024)}' /proc/meminfo)
((free >= min_memory_mib)) || sick "$free MiB of memory is available, below $min_memory_mib"
