#!/bin/bash
# A Prolog that sends a job back to the queue while the licence server is away. That is not this node's fault.
#CHOOK --timeout 5 --retries 2 --on-failure requeue --outside-job
set -euo pipefail
export PATH=/usr/bin:/bin

server= # its name or address; with none, this script does nothing
port=27000
partition= # only jobs of this partition need it; with none, all do

[[ $server && (-z $partition || $partition == "${CRANE_JOB_PARTITION:-}") ]] || exit 0
if ! { true <>"/dev/tcp/$server/$port"; } 2>/dev/null; then
    echo "the licence server $server:$port does not answer" >&2
    exit 1
fi
