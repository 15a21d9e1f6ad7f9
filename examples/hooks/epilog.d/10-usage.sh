#!/bin/bash
# An Epilog that logs one line for each job: what it used on this node. A full disk drains nothing.
#CHOOK --timeout 10 --on-failure warn
set -euo pipefail
export PATH=/usr/bin:/bin LC_ALL=C.UTF-8

log=/var/log/crane-usage.log

memory=${CRANE_JOB_MAX_MEMORY:+$((CRANE_JOB_MAX_MEMORY >> 20))}
umask 027
# What is not known is unset, and logged as "-". Users choose the job's name: %q keeps it to one line.
printf '%(%FT%T%z)T job=%s user=%s account=%q exit=%s cpu_seconds=%s peak_mib=%s name=%q\n' -1 \
    "$CRANE_JOB_ID" "${CRANE_JOB_USER:--}" "${CRANE_JOB_ACCOUNT:--}" "${CRANE_JOB_EXIT_CODE:--}" \
    "${CRANE_JOB_CPU_SECONDS:--}" "${memory:--}" "${CRANE_JOB_NAME:--}" >>"$log"
