/* `become` of csupervisor/procs/launch.py, for a child that is no fork of the interpreter.
 *
 * Its order is the contract here too. We start with all signals blocked and the descriptors in their places.
 * procs/native.py describes the launch in words that each end with a NUL, in the order in which we need them.
 * A list is its length and then its items. The bytes of the preamble come after the last word.
 */
#include "native.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define REPORT_FD 3
#define NOT_STARTED 126
#define CLOSE_RANGE 436 /* on every architecture */
#define MOST_CPUS 65536
#define NEW_SESSION -1
#define NEW_TERMINAL -2

static char *next, *end;

/* `stage` is one of `rules.outcome.Stage`. */
static _Noreturn void fail(const char *stage, const char *subject) {
  char report[1200];
  (void)!write(REPORT_FD, report, snprintf(report, sizeof report, "%d,%s,%d,%.1000s", getpid(), stage, errno, subject));
  _exit(NOT_STARTED);
}

/* To the supervisor this is a process that could not be made, for which an epilog may wait. */
static _Noreturn void fail_to_begin(void) { fail("fork", ""); }

static void *allocate(size_t count, size_t size) {
  void *memory = calloc(count + 1, size);
  if (!memory) fail_to_begin();
  return memory;
}

static char *word(void) {
  char *found = next;
  if (next >= end) _exit(NOT_STARTED);
  next += strlen(next) + 1;
  return found;
}

/* A limit may be -1, or above the largest signed number. Both keep their bits. */
static long long number(void) { return strtoull(word(), NULL, 10); }

/* Returns a list that ends with NULL. It has a free place before its first item. */
static char **words(void) {
  size_t count = number();
  char **list = (char **)allocate(count + 1, sizeof *list) + 1;
  for (size_t i = 0; i < count; i++) list[i] = word();
  return list;
}

static void read_description(int fd) {
  struct stat file;
  if (fstat(fd, &file) < 0) fail_to_begin();
  end = next = allocate(file.st_size, 1);
  for (ssize_t size; end - next < file.st_size; end += size)
    if ((size = pread(fd, end, file.st_size - (end - next), end - next)) <= 0) fail_to_begin();
}

static void close_from(int lowest) {
  if (syscall(CLOSE_RANGE, lowest, ~0U, 0) == 0) return;
  DIR *listing = opendir("/proc/self/fd"); /* before Linux 5.9 */
  if (!listing) fail_to_begin();
  for (struct dirent *entry; (entry = readdir(listing));)
    if (atoi(entry->d_name) >= lowest && atoi(entry->d_name) != dirfd(listing)) close(atoi(entry->d_name));
  closedir(listing);
}

static int write_file(const char *path, const char *text) {
  int fd = open(path, O_WRONLY);
  if (fd < 0 || write(fd, text, strlen(text)) < 0) return -1;
  return close(fd);
}

/* `list` has commas between its numbers. An empty one changes nothing. */
static int bind_to_cpus(char *list) {
  static cpu_set_t cpus[MOST_CPUS / CPU_SETSIZE];
  if (!*list) return 0;
  memset(cpus, 0, sizeof cpus);
  do CPU_SET_S(strtoull(list, &list, 10), sizeof cpus, cpus);
  while (*list++);
  return sched_setaffinity(0, sizeof cpus, cpus);
}

/* A Ctrl-C that came before setsid was meant for our parent, and must not kill an epilog. */
static void forget_group_signals(void) {
  sigset_t pending, one;
  siginfo_t sender;
  sigpending(&pending);
  for (int signal = 1; signal < NSIG; signal++) {
    if (sigismember(&pending, signal) != 1) continue;
    sigemptyset(&one);
    sigaddset(&one, signal);
    if (sigtimedwait(&one, &sender, &(struct timespec){0}) > 0 && sender.si_pid == getppid()) kill(getpid(), signal);
  }
}

static void enter(void) {
  struct rlimit locks;
  rlim_t mark = number();
  getrlimit(RLIMIT_LOCKS, &locks);
  if (mark && setrlimit(RLIMIT_LOCKS, &(struct rlimit){mark, locks.rlim_max}) < 0) _exit(NOT_STARTED);
  for (char **path = words(); *path; path++)
    if (write_file(*path, "0") < 0) fail("join cgroup", *path);
  char *cpus = word();
  if (bind_to_cpus(cpus) < 0) fail("bind to CPUs", cpus);
  int score = open("/proc/self/oom_score_adj", O_WRONLY);
  const char *value = word();
  (void)!write(score, value, strlen(value)); /* lowering it takes a privilege */
  close(score);
  umask(number());
}

static void take_session(void) {
  pid_t group = number();
  if (group != NEW_SESSION && group != NEW_TERMINAL) {
    if (group != getpgrp() && setpgid(0, group) < 0) fail("take the terminal", "");
    return;
  }
  if (setsid() < 0) fail("take the terminal", "");
  forget_group_signals();
  if (group == NEW_TERMINAL && ioctl(0, TIOCSCTTY, 0) < 0) fail("take the terminal", "");
}

/* Raise each hard limit as far as the site's needs, while we still have the right. */
static void allow_limits(void) {
  for (long long left = number(); left--;) {
    struct rlimit limit;
    int resource = number();
    rlim_t wanted = number();
    const char *name = word();
    if (getrlimit(resource, &limit) < 0) fail("set", name);
    if (wanted > limit.rlim_max && setrlimit(resource, &(struct rlimit){limit.rlim_cur, wanted}) < 0) fail("set", name);
  }
}

static void become_user(void) {
  const char *name = word();
  if (!*name) return;
  long long uid = number(), gid = number(), count = number(); /* -1 keeps our groups */
  gid_t *groups = allocate(count < 0 ? 0 : count, sizeof *groups), gids[3];
  uid_t uids[3];
  for (long long i = 0; i < count; i++) groups[i] = number();
  if (count >= 0 && setgroups(count, groups) < 0) fail("become", name);
  if (setresgid(gid, gid, gid) < 0 || setresuid(uid, uid, uid) < 0) fail("become", name);
  if (getresuid(uids, uids + 1, uids + 2) < 0 || getresgid(gids, gids + 1, gids + 2) < 0) fail("become", name);
  for (int i = 0; i < 3; i++)
    if (uids[i] != uid || gids[i] != gid) errno = EINVAL, fail("become", name);
}

static void die_with_parent(void) {
  pid_t parent = number(); /* 0 if we are to outlive it */
  if (parent && (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != parent)) _exit(NOT_STARTED);
}

static void reset_signals(void) {
  const long action[8] = {0}; /* the kernel's form of SIG_DFL, since sigaction(3) will not touch glibc's own two */
  sigset_t none;
  for (int signal = 1; signal < NSIG; signal++) syscall(SYS_rt_sigaction, signal, action, NULL, (NSIG - 1) / 8);
  for (long long left = number(); left--;) signal(number(), SIG_IGN);
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, NULL);
}

static void open_files(void) {
  for (long long left = number(); left--;) {
    int target = number(), flags = number(); /* -1 shares stderr's */
    const char *path = word();
    int fd = flags < 0 ? dup(2) : open(path, flags | O_NOCTTY, 0644);
    if (fd < 0 || dup2(fd, target) < 0) fail("open", path);
    close(fd);
  }
}

static void write_preamble(void) {
  char *data = end - number();
  for (long long left = number(); left--;) {
    int fd = number();
    char *stop = data + number();
    for (ssize_t size; data < stop && (size = write(fd, data, stop - data)) > 0;) data += size;
    data = stop;
  }
}

/* Set as the user, so that the kernel refuses whatever would be a gain. Only the site's limits have names, and must hold. */
static void apply_inherited(void) {
  bind_to_cpus(word());
  const char *nice = word();
  if (*nice) setpriority(PRIO_PROCESS, 0, atoi(nice));
  for (long long left = number(); left--;) {
    int resource = number();
    struct rlimit limit = {.rlim_cur = number()};
    limit.rlim_max = number();
    const char *name = word();
    if (setrlimit(resource, &limit) < 0 && *name) fail("set", name);
  }
}

static int is_text(const char *path, const char *name) {
  char head[256];
  int fd = open(path, O_RDONLY);
  ssize_t size = fd < 0 ? -1 : read(fd, head, sizeof head);
  if (size < 0) fail("execute", name);
  close(fd);
  char *newline = memchr(head, '\n', size);
  return !memchr(head, '\0', newline ? newline - head : size);
}

static void check_version(const char *name) {
  struct stat file;
  long long size = number(), modified = number();
  if (size < 0) return;
  if (stat(name, &file) < 0) fail("execute", name);
  if (file.st_size != size || file.st_mtim.tv_sec * 1000000000LL + file.st_mtim.tv_nsec != modified)
    errno = ESTALE, fail("execute", name);
}

/* As execvp(3), with the `paths` at which the program may be. */
static _Noreturn void execute(const char *name, char **paths, char **argv, char **env) {
  int code = ENOENT;
  for (char **path = paths; *path; path++) {
    struct stat file;
    execve(*path, argv, env);
    int error = errno;
    if (error == ENOEXEC && is_text(*path, name)) {
      argv[-1] = "/bin/sh"; /* `words` has left this place free */
      argv[0] = *path;
      execve(argv[-1], argv - 1, env);
      fail("execute", name);
    }
    if (!paths[1] || (error != ENOENT && error != ENOTDIR && error != EACCES)) errno = error, fail("execute", name);
    if (error == EACCES && stat(*path, &file) == 0 && S_ISREG(file.st_mode)) code = EACCES;
  }
  errno = code;
  fail("execute", name);
}

_Noreturn void launch(int description) {
  prctl(PR_SET_NAME, "csupervisor-new"); /* `native.is_before_exec` may go by this */
  fcntl(REPORT_FD, F_SETFD, FD_CLOEXEC);
  read_description(description);
  close_from(description); /* now, not at exec: opening the user's files may block for ever */
  const char *name = word(), *cwd = word();
  char **paths = words(), **argv = words(), **env = words(); /* before any limit on our memory */
  enter();
  take_session();
  allow_limits();
  become_user();
  die_with_parent(); /* only now: setuid clears it */
  reset_signals();
  open_files();
  write_preamble();
  if (chdir(cwd) < 0) fail("change to", cwd);
  apply_inherited();
  if (!*argv) serve_questions(); /* only the helper has no program */
  check_version(name);
  execute(name, paths, argv, env);
}
