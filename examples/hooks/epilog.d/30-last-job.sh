#!/bin/bash
# An Epilog that removes a user's files from the node's shared temporary directories, after their last job here.
# Only for nodes that users reach through jobs alone.
#CHOOK --timeout 50 --on-failure warn --outside-job
set -euo pipefail
export PATH=/usr/bin:/bin

directories=(/dev/shm /tmp)
first_uid=1000 # lower ones are the system's

# An unset count is not known, which is not 0.
[[ ${CRANE_USER_OTHER_JOBS:-} == 0 ]] && ((${CRANE_JOB_UID:?} >= first_uid)) || exit 0
# A rehearsal, as yourself or as nobody, must not empty the /tmp of the machine that you work on.
((CRANE_JOB_UID != EUID && CRANE_JOB_UID != 65534)) || exit 0

# find follows no link. A directory stays if it holds another's file.
find "${directories[@]}" -xdev -ignore_readdir_race -mindepth 1 -uid "$CRANE_JOB_UID" \
    \( ! -type d -o -empty \) -delete
