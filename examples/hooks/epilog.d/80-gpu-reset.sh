#!/bin/bash
# An Epilog that resets the job's GPUs, and no other. One that cannot be reset at two tries drains the node.
# Some NVLink boards cannot reset one GPU alone: try the command by hand first.
#CHOOK --timeout 60 --retries 1 --outside-job
set -euo pipefail
export PATH=/usr/bin:/bin

nvidia_smi=/usr/bin/nvidia-smi
driver=/proc/driver/nvidia

# A device number is not an index of nvidia-smi. The driver says which GPU has it.
uuid_of() {
    local file
    file=$(grep -lE "^Device Minor:\s+$1\$" "$driver"/gpus/*/information) &&
        awk '/^GPU UUID:/ {print $3}' "$file"
}

status=0
IFS=, read -ra numbers <<<"${CRANE_JOB_GPUS:-}"
for number in "${numbers[@]}"; do
    said="it is unknown to the driver"
    # Without -i, nvidia-smi resets every GPU.
    if ! { uuid=$(uuid_of "$number") && said=$("$nvidia_smi" --gpu-reset -i "${uuid:?}" 2>&1); }; then
        echo "GPU $number was not reset: ${said%%$'\n'*}" >&2
        status=1
    fi
done
exit $status
