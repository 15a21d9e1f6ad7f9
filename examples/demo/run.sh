#!/bin/sh
# Plays one job with all ten hooks, then shows its timeline. Leaves nothing behind.
set -eu
cd "$(dirname "$0")"
CSUPERVISOR_STATE_DIR=$(mktemp -d)
export CSUPERVISOR_STATE_DIR
trap 'rm -r "$CSUPERVISOR_STATE_DIR"' EXIT

MANPATH=/usr/share/man csupervisor run -C config.yaml -J demo -A lab \
    --task-prolog hooks/say.sh --task-epilog hooks/say.sh \
    -- sh -c 'echo "The task sees GREETING=$GREETING and MANPATH=${MANPATH-(unset)}."'
echo
csupervisor show
