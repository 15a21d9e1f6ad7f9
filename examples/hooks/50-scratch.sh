#!/bin/bash
# A private scratch directory for each job, as its TMPDIR. Set this one script as Prolog, TaskProlog and Epilog.
#CHOOK --timeout 300
set -euo pipefail
export PATH=/usr/bin:/bin

# On a local disk, and beneath directories that only root may write: never under /tmp.
base=/var/scratch

scratch=$base/job_${CRANE_JOB_ID:?}

# A user owns the job's directory but not its parent, and so cannot put a link in its place.
require_own_base() {
    (umask 022 && mkdir -p -- "$base")
    if [[ -L $base || ! -O $base ]] || ((8#$(stat -c %a -- "$base") & 8#022)); then
        echo "$base must be a real directory that only root may write" >&2
        exit 1
    fi
}

# rm unlinks a link and never follows it. A recursive chown or chmod here would not be as safe.
remove_scratch() {
    rm -rf --one-file-system -- "$scratch"
}

case ${CRANE_SCRIPT_CONTEXT:?this script needs PrologFlags: RunInJob} in
Prolog)
    require_own_base
    remove_scratch # of a requeued job whose node crashed
    mkdir -m 700 -- "$scratch"
    chown -h -- "${CRANE_JOB_UID:?}:${CRANE_JOB_GID:?}" "$scratch"
    ;;
TaskProlog)
    echo "export TMPDIR=$scratch"
    ;;
Epilog)
    require_own_base
    remove_scratch
    ;;
esac
