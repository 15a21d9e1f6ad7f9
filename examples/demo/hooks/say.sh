#!/bin/sh
echo "hello from ${CRANE_SCRIPT_CONTEXT:-a crun hook}"
