#!/bin/sh
echo "export GREETING=HelloWorld"
echo "unset MANPATH"
echo "print The TaskProlog of task $CRANE_PROCID says hello."
