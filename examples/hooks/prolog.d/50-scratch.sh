#!/bin/bash
# A Prolog that makes a private scratch directory for the job, and gives it to every task as TMPDIR.
#CHOOK --timeout 60 --on-failure drain,requeue --directives
set -euo pipefail
export PATH=/usr/bin:/bin

# On a local disk, and beneath directories that only root may write: never under /tmp.
base=/var/scratch # the same in epilog.d/50-scratch.sh

[[ ${CRANE_JOB_UID:-} ]] || exit 0 # the job is another supervisor's
scratch=$base/job_${CRANE_JOB_ID:?}

# A user owns the job's directory but not its parent, and so cannot put a link in its place.
(umask 022 && mkdir -p -- "$base")
if [[ -L $base || ! -O $base ]] || ((8#$(stat -c %a -- "$base") & 8#022)); then
    echo "$base must be a real directory that only root may write" >&2
    exit 1
fi

rm -rf --one-file-system -- "$scratch" # of a requeued job whose node crashed
mkdir -m 700 -- "$scratch"
chown -h -- "${CRANE_JOB_UID:?}:${CRANE_JOB_GID:?}" "$scratch"
echo "export TMPDIR=$scratch"
