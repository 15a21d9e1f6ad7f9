#!/bin/bash
# An Epilog that removes the job's scratch directory.
#CHOOK --timeout 120 --undoes 50-scratch.sh --outside-job
set -euo pipefail
export PATH=/usr/bin:/bin

base=/var/scratch # the same in prolog.d/50-scratch.sh

# The Prolog made nothing in a base that a user could change.
[[ -d $base && ! -L $base && -O $base ]] && ! ((8#$(stat -c %a -- "$base") & 8#022)) || exit 0

# rm unlinks a link and never follows it. A recursive chown or chmod here would not be as safe.
rm -rf --one-file-system -- "$base/job_${CRANE_JOB_ID:?}"
