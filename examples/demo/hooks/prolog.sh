#!/bin/bash
# Refuses the job, and so drains the node, when less than 200 MiB of memory is available.
export PATH=/usr/bin:/bin
available=$(awk '/^MemAvailable:/ {print int($2 / 1024)}' /proc/meminfo)
echo "job $CRANE_JOB_ID of account $CRANE_JOB_ACCOUNT on $CRANE_JOB_NODELIST: $available MiB available"
if ((available < 200)); then
    echo "only $available MiB of memory is available" >&2
    exit 1
fi
