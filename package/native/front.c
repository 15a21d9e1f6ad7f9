/* csupervisor/craned/start/front.py, for a step that starts warm.
 *
 * An interpreter's start is a fifth of a step's CPU time, and craned holds a node-wide lock meanwhile. This does
 * only what nearly every step needs. At anything else, and for every other command, it becomes Python, which then
 * has the arguments, environment and descriptors that we had. The messages are those of start/protocol.py.
 */
#include "native.h"

#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define TEMPLATE_SECONDS 2
#define FINGERPRINT_BYTES 8
#define ORDER_BYTES 16384
#define START "lib/packages/csupervisor/craned/start"
#define NAME_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_"

static char prefix[PATH_MAX] = "/usr";

/* We are PREFIX/bin/csupervisor, so an unpacked package runs wherever it lies. */
static void find_prefix(void) {
  char self[PATH_MAX] = "";
  if (readlink("/proc/self/exe", self, sizeof self - 1) < 0) return;
  for (int level = 0; level < 2 && strrchr(self, '/'); level++) *strrchr(self, '/') = '\0';
  strcpy(prefix, self);
}

static void *or_die(void *memory) {
  if (!memory) perror("csupervisor"), exit(1);
  return memory;
}

static char *installed(const char *name) {
  char *path;
  return or_die(asprintf(&path, "%s/lib/csupervisor/%s", prefix, name) < 0 ? NULL : path);
}

/* `worker` is -1, or the connection to one that has craned's pipes. */
static _Noreturn void become_python(int argc, char **argv, int worker) {
  char **words = or_die(calloc(argc + 5, sizeof *words)), **next = words, option[32];
  *next++ = installed("bin/python3");
  *next++ = "-ISXutf8";
  *next++ = installed("main.py");
  for (int i = 1; i < argc; i++) *next++ = argv[i];
  if (worker >= 0) {
    snprintf(*next = option, sizeof option, "--worker-fd=%d", worker);
    fcntl(worker, F_SETFD, 0);
  }
  execv(installed("bin/csupervisor"), words); /* a link to python3, which gives the process our name */
  fprintf(stderr, "csupervisor: cannot run %s: %m\n", words[0]);
  exit(126);
}

/* Returns -1 unless it is open, and is not one of the three streams. */
static int descriptor(const char *text) {
  size_t digits = strspn(text, "0123456789");
  int fd = digits < 10 && !text[digits] ? atoi(text) : -1;
  return fd > 2 && fcntl(fd, F_GETFD) >= 0 ? fd : -1;
}

/* We start in craned's process group, and must outlive what is sent to it. */
static void ignore_signals(void) {
  const int numbers[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGTSTP, SIGPIPE, SIGUSR1, SIGUSR2, SIGALRM};
  for (size_t i = 0; i < sizeof numbers / sizeof *numbers; i++) signal(numbers[i], SIG_IGN);
}

/* Returns /dev/null, having put it in place of any stream that craned has closed. */
static int open_null(void) {
  int null;
  do null = open("/dev/null", O_RDWR);
  while (null >= 0 && null <= 2);
  fcntl(null, F_SETFD, FD_CLOEXEC);
  return null;
}

/* zlib's crc32. */
static uint32_t sum_bytes(uint32_t sum, const char *data, size_t size) {
  for (sum = ~sum; size--;) {
    sum ^= (unsigned char)*data++;
    for (int bit = 0; bit < 8; bit++) sum = sum >> 1 ^ (sum & 1 ? 0xEDB88320 : 0);
  }
  return ~sum;
}

static uint32_t sum_file(uint32_t sum, const char *path) {
  char data[4096];
  int fd = open(path, O_RDONLY);
  for (ssize_t size; (size = read(fd, data, sizeof data)) > 0;) sum = sum_bytes(sum, data, size);
  close(fd);
  return sum;
}

/* It must equal that of front.py, which started the template. */
static uint32_t fingerprint(void) {
  char facts[2 * PATH_MAX];
  struct stat file = {0};
  mode_t mask = umask(0);
  umask(mask);
  stat(installed(START "/front.py"), &file);
  snprintf(facts, sizeof facts, "%s %ju %ju %lld %u %d", installed("bin/python3"), (uintmax_t)file.st_dev,
           (uintmax_t)file.st_ino, file.st_ctim.tv_sec * 1000000000LL + file.st_ctim.tv_nsec, mask,
           getpriority(PRIO_PROCESS, 0));
  return sum_file(sum_file(sum_bytes(0, facts, strlen(facts)), "/proc/self/limits"), "/proc/self/environ");
}

/* It is named after craned's pid and start time, which is the twentieth field after the command. */
static struct sockaddr_un template_address(void) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  char path[32], line[1024] = "";
  int craned = getppid();
  snprintf(path, sizeof path, "/proc/%d/stat", craned);
  int fd = open(path, O_RDONLY);
  char *field = read(fd, line, sizeof line - 1) > 0 ? strrchr(line, ')') : NULL;
  close(fd);
  for (int i = 0; i < 20 && field; i++) field = strchr(field + 1, ' ');
  snprintf(address.sun_path, sizeof address.sun_path, "/run/csupervisor/template-%d-%llu.sock", craned,
           field ? strtoull(field, NULL, 10) : 0);
  return address;
}

static void set_timeout(int connection, int seconds) {
  struct timeval limit = {.tv_sec = seconds};
  setsockopt(connection, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit);
  setsockopt(connection, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
}

/* Returns the connection to a fork of this craned's template, or -1. */
static int ask_template(void) {
  struct sockaddr_un address = template_address();
  struct ucred template;
  socklen_t size = sizeof template;
  char ours[FINGERPRINT_BYTES + 1], theirs[FINGERPRINT_BYTES + 1] = "";
  int worker = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  set_timeout(worker, TEMPLATE_SECONDS);
  if (connect(worker, (struct sockaddr *)&address, sizeof address) < 0) return -1;
  if (getsockopt(worker, SOL_SOCKET, SO_PEERCRED, &template, &size) < 0 || template.uid != geteuid()) return -1;
  snprintf(ours, sizeof ours, "%08x", fingerprint());
  if (recv(worker, theirs, FINGERPRINT_BYTES, 0) < 0 || strcmp(ours, theirs)) { /* it is stuck or stale */
    unlink(address.sun_path);
    if (template.pid > 0) kill(template.pid, SIGKILL);
    return -1;
  }
  set_timeout(worker, 0);
  return worker;
}

static int send_pipes(int worker, const int pipes[2]) {
  _Alignas(struct cmsghdr) char control[CMSG_SPACE(2 * sizeof(int))] = {0};
  struct iovec byte = {"", 1};
  struct msghdr message = {.msg_iov = &byte, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
  struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
  *rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(2 * sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
  memcpy(CMSG_DATA(rights), pipes, 2 * sizeof(int));
  return sendmsg(worker, &message, 0);
}

static int is_for_recovery(const char *variable) {
  if (variable[strspn(variable, NAME_CHARACTERS)] != '=') return 0;
  return !strncmp(variable, "CSUPERVISOR_", 12) || !strncmp(variable, "LD_LIBRARY_", 11) || !strncmp(variable, "TZ=", 3);
}

/* As `protocol.wait`. The order's words are "wait", the title and three arguments. Returns only if it fails. */
static void become_shell(int worker, int null, char *order) {
  char *python[] = {installed("bin/python3"), "-E", "-P", "-Xutf8", "-m", "csupervisor.craned.recover"};
  size_t variables = 0;
  while (environ[variables]) variables++;
  char **words = or_die(calloc(variables + 12, sizeof *words)), **next = words;
  *next++ = order += strlen(order) + 1;
  *next++ = installed(START "/front.sh");
  for (char **variable = environ; *variable; variable++)
    if (is_for_recovery(*variable)) *next++ = *variable;
  for (size_t i = 0; i < sizeof python / sizeof *python; i++) *next++ = python[i];
  for (int i = 0; i < 3; i++) *next++ = order += strlen(order) + 1;

  setsid(); /* craned's sweep signals groups, and should reach us */
  int score = open("/proc/self/oom_score_adj", O_WRONLY | O_CLOEXEC);
  (void)!write(score, "-1000", 5); /* the worker meets the same refusal, and logs it */
  if (dup2(worker, 0) < 0 || dup2(null, 1) < 0 || dup2(null, 2) < 0 || chdir("/") < 0) return;
  execve("/bin/sh", words, (char *[]){NULL});
}

int main(int argc, char **argv) {
  if (argc == 3 && !strcmp(argv[1], "--launch-fd") && descriptor(argv[2]) >= 0) launch(descriptor(argv[2]));
  find_prefix();
  if (argc != 5 || strcmp(argv[1], "--input-fd") || strcmp(argv[3], "--output-fd")) become_python(argc, argv, -1);
  ignore_signals();
  const int pipes[2] = {descriptor(argv[2]), descriptor(argv[4])};
  const char *warm = getenv("CSUPERVISOR_WARM");
  if (pipes[0] < 0 || pipes[1] < 0 || (warm && !strcmp(warm, "0"))) become_python(argc, argv, -1);

  int null = open_null(), worker = null < 0 ? -1 : ask_template();
  if (worker < 0 || send_pipes(worker, pipes) < 0) become_python(argc, argv, -1);

  static char order[ORDER_BYTES + 8]; /* the spare NULs end its words, whatever it holds */
  if (recv(worker, order, sizeof "wait", MSG_PEEK) != sizeof "wait" || strcmp(order, "wait"))
    become_python(argc, argv, worker);
  if (recv(worker, order, ORDER_BYTES, MSG_WAITALL) == ORDER_BYTES) {
    for (int i = 0; i < 2; i++) fcntl(pipes[i], F_SETFD, FD_CLOEXEC);
    become_shell(worker, null, order);
  }
  return 1; /* the worker takes this for the front's death */
}
