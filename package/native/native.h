/* /usr/bin/csupervisor in the packages. It does what nearly every job needs, and leaves all else to Python.
 *
 *   front.c    a step's warm start, and the way to Python for every other command
 *   launch.c   a hook or a task, from its supervisor's posix_spawn to its exec
 *   helper.c   reading a file, a directory or a user's entry, any of which can hang
 */
#define _GNU_SOURCE

_Noreturn void launch(int description);
_Noreturn void serve_questions(void);
