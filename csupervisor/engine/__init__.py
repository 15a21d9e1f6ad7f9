"""Runs a hook list, a task, a step and the node hooks. It cannot tell which front door called."""
