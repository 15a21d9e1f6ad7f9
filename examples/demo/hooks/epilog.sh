#!/bin/sh
echo "job $CRANE_JOB_ID of $CRANE_JOB_USER ended with $CRANE_JOB_EXIT_CODE"
