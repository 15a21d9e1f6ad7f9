JobLifecycleHook:
  # These run prolog.d/* and epilog.d/* from this file's directory, the highest number first.
  Prolog: /opt/csupervisor/bin/csupervisor-prolog
  Epilog: /opt/csupervisor/bin/csupervisor-epilog
  # craned has one timeout for each of the two, so it should cover all the scripts' own.
  PrologTimeout: 140
  EpilogTimeout: 320
