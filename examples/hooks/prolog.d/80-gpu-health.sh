#!/bin/bash
# A Prolog that drains the node if one of the job's GPUs is missing, has memory errors or is still in use.
#CHOOK --timeout 30 --on-failure drain,requeue --outside-job
set -euo pipefail
export PATH=/usr/bin:/bin

nvidia_smi=/usr/bin/nvidia-smi
driver=/proc/driver/nvidia

sick() {
    echo "$*" >&2
    exit 1
}

# A device number is not an index of nvidia-smi. The driver says which GPU has it.
uuid_of() {
    local file
    file=$(grep -lE "^Device Minor:\s+$1\$" "$driver"/gpus/*/information) &&
        awk '/^GPU UUID:/ {print $3}' "$file"
}

IFS=, read -ra numbers <<<"${CRANE_JOB_GPUS:-}"
for number in "${numbers[@]}"; do
    uuid=$(uuid_of "$number") || sick "GPU $number is unknown to the driver"
    ask=("$nvidia_smi" -i "$uuid" "--format=csv,noheader")
    errors=$("${ask[@]}" --query-gpu=ecc.errors.uncorrected.volatile.total) ||
        sick "GPU $number does not answer: ${errors%%$'\n'*}"
    [[ $errors != [1-9]* ]] || sick "GPU $number has $errors uncorrected memory errors"
    pids=$("${ask[@]}" --query-compute-apps=pid) || sick "GPU $number does not answer"
    [[ -z $pids ]] || sick "GPU $number is still used by process ${pids%%$'\n'*}"
done
