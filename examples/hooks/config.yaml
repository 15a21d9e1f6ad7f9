# Paths are relative to this file. Each list runs in reverse order of name: the highest number first.
JobLifecycleHook:
  Prolog: 90-health.sh, 50-scratch.sh
  TaskProlog: 50-scratch.sh
  Epilog: 50-scratch.sh, 10-usage.sh
  # Without this, craned runs the Prolog and Epilog itself and does not tell them the job's owner.
  PrologFlags: RunInJob
