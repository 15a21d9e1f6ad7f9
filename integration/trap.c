/* Preloaded by `trap.py`. In Python processes, asks the test before each fork and each change to a file.
 *
 * A question is "CALL PATH". The answer is one byte: an errno, or 0 to go on. The connection stays open until
 * the call has returned, so the test sees one call at a time. With no test listening, every call goes on.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int in_python;

__attribute__((constructor)) static void start(void) {
  char program[PATH_MAX] = "";
  in_python = readlink("/proc/self/exe", program, sizeof program - 1) > 0 &&
              strncmp(strrchr(program, '/'), "/python", 7) == 0;
}

static void hang_up(int *line) {
  int saved = errno;
  if (*line >= 0) close(*line);
  *line = -1;
  errno = saved;
}

/* The path is `name` beneath the descriptor `at`. Either may be absent. */
static int ask(int *line, const char *call, int at, const char *name) {
  struct sockaddr_un address = {AF_UNIX, "\0" ADDRESS};
  char link[32] = "/proc/self/cwd", base[PATH_MAX] = "", question[2 * PATH_MAX + 32];
  unsigned char answer = 0;
  if (!in_python) return 0;
  if (at >= 0) snprintf(link, sizeof link, "/proc/self/fd/%d", at);
  if (at != -1 && name[0] != '/' && readlink(link, base, sizeof base - 1) < 0) return 0;
  snprintf(question, sizeof question, "%s %s%s%s", call, base, *base && *name ? "/" : "", name);
  *line = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  while (connect(*line, (struct sockaddr *)&address, sizeof address.sun_family + sizeof ADDRESS) < 0)
    if (errno != EINTR) return 0;
  send(*line, question, strlen(question), MSG_NOSIGNAL);
  while (recv(*line, &answer, 1, 0) < 0 && errno == EINTR) {}
  return answer;
}

static int is_file(int fd) {
  struct stat found;
  return in_python && fstat(fd, &found) == 0 && S_ISREG(found.st_mode);
}

#define ASK(wanted, call, at, name)                        \
  __attribute__((cleanup(hang_up))) int line = -1;         \
  int error = (wanted) ? ask(&line, call, at, name) : 0;   \
  if (error) return errno = error, -1

#define TRAP(type, function, parameters, arguments, wanted, call, at, name) \
  type function parameters {                                                \
    ASK(wanted, call, at, name);                                            \
    return REAL(function) arguments;                                        \
  }

#define OPEN(function, at, ...)                                                              \
  int function(__VA_ARGS__, int flags, ...) {                                                \
    va_list rest;                                                                            \
    va_start(rest, flags);                                                                   \
    mode_t mode = va_arg(rest, mode_t);                                                      \
    va_end(rest);                                                                            \
    ASK(flags & (O_ACCMODE | O_CREAT), flags & O_CREAT ? "create" : "open", at, path);       \
    return REAL(openat64)(at, path, flags, mode);                                            \
  }

OPEN(open, AT_FDCWD, const char *path)
OPEN(open64, AT_FDCWD, const char *path)
OPEN(openat, at, int at, const char *path)
OPEN(openat64, at, int at, const char *path)

TRAP(ssize_t, write, (int fd, const void *data, size_t size), (fd, data, size), size && is_file(fd), "write", fd, "")
TRAP(ssize_t, writev, (int fd, const struct iovec *parts, int count), (fd, parts, count), is_file(fd), "write", fd, "")
TRAP(ssize_t, pwrite64, (int fd, const void *data, size_t size, off64_t offset), (fd, data, size, offset), 1, "write",
     fd, "")
TRAP(int, ftruncate64, (int fd, off64_t size), (fd, size), 1, "truncate", fd, "")
TRAP(int, fsync, (int fd), (fd), 1, "sync", fd, "")
TRAP(int, fdatasync, (int fd), (fd), 1, "sync", fd, "")
TRAP(int, mkdir, (const char *path, mode_t mode), (path, mode), 1, "mkdir", AT_FDCWD, path)
TRAP(int, mkdirat, (int at, const char *path, mode_t mode), (at, path, mode), 1, "mkdir", at, path)
TRAP(int, rename, (const char *old, const char *path), (old, path), 1, "rename", AT_FDCWD, path)
TRAP(int, renameat, (int from, const char *old, int at, const char *path), (from, old, at, path), 1, "rename", at, path)
TRAP(int, link, (const char *old, const char *path), (old, path), 1, "link", AT_FDCWD, path)
TRAP(int, linkat, (int from, const char *old, int at, const char *path, int flags), (from, old, at, path, flags), 1,
     "link", at, path)
TRAP(int, unlink, (const char *path), (path), 1, "unlink", AT_FDCWD, path)
TRAP(int, unlinkat, (int at, const char *path, int flags), (at, path, flags), 1, "unlink", at, path)

int bind(int fd, __CONST_SOCKADDR_ARG any, socklen_t size) {
  const struct sockaddr_un *address = any.__sockaddr_un__;
  ASK(address->sun_family == AF_UNIX && size > sizeof address->sun_family && address->sun_path[0], "bind", AT_FDCWD,
      address->sun_path);
  return REAL(bind)(fd, any, size);
}

pid_t fork(void) {
  ASK(1, "fork", -1, "");
  hang_up(&line);
  return REAL(fork)();
}

int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                const posix_spawnattr_t *attributes, char *const argv[], char *const env[]) {
  int line = -1, error = ask(&line, "fork", -1, "");
  hang_up(&line);
  return error ? error : REAL(posix_spawn)(pid, path, actions, attributes, argv, env);
}
