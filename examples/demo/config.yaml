# All eight configured hooks; run.sh adds --task-prolog and --task-epilog. Paths are relative to this file.
JobLifecycleHook:
  CrunProlog: hooks/say.sh
  CranectldProlog: hooks/say.sh
  Prolog: hooks/prolog.sh
  TaskProlog: hooks/task-prolog.sh
  TaskEpilog: hooks/say.sh
  CrunEpilog: hooks/say.sh
  Epilog: hooks/epilog.sh
  CranectldEpilog: hooks/say.sh
  PrologFlags: RunInJob
  PrologEpilogTimeout: 10
