/* The helper of csupervisor/procs/helper.py, for the questions of procs/shortcuts.py, which describes their answers.
 *
 * Its stdin is a socket. An answer is its size, in four bytes, and then its bytes. At any trouble the answer is
 * empty: the supervisor then asks a fork of itself, which knows what each kind of trouble means.
 */
#include "native.h"

#include <arpa/inet.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <grp.h>
#include <limits.h>
#include <pwd.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define MOST_GROUPS 65536

static bool read_file(FILE *answer, const char *path, long long most) {
  struct stat file;
  char data[16384];
  if (stat(path, &file) < 0 || !S_ISREG(file.st_mode)) return false;
  int fd = open(path, O_RDONLY | O_NONBLOCK);
  if (fd < 0) return false;
  fprintf(answer, "%u %lld %lld%c", file.st_mode, (long long)file.st_size,
          file.st_mtim.tv_sec * 1000000000LL + file.st_mtim.tv_nsec, 0);
  ssize_t size = 0;
  for (; most > 0 && (size = read(fd, data, most < (long long)sizeof data ? (size_t)most : sizeof data)) > 0; most -= size)
    fwrite(data, 1, size, answer);
  close(fd);
  return size >= 0;
}

static bool list_directory(FILE *answer, const char *path) {
  DIR *directory = opendir(path);
  if (!directory) return false;
  fputc('/', answer);
  for (struct dirent *entry; errno = 0, (entry = readdir(directory));) {
    struct stat file;
    bool is_directory = entry->d_type == DT_DIR;
    if (entry->d_type == DT_UNKNOWN && fstatat(dirfd(directory), entry->d_name, &file, AT_SYMLINK_NOFOLLOW) == 0)
      is_directory = S_ISDIR(file.st_mode);
    if (!is_directory) fprintf(answer, "%s/", entry->d_name);
  }
  bool is_whole = !errno;
  closedir(directory);
  return is_whole;
}

static struct passwd *write_entry(FILE *answer, uid_t uid) {
  struct passwd *entry = getpwuid(uid);
  if (!entry || !entry->pw_name || !entry->pw_dir || !entry->pw_shell) return NULL;
  fprintf(answer, "%s%c%s%c%s%c", entry->pw_name, 0, entry->pw_dir, 0, entry->pw_shell, 0);
  return entry;
}

static bool look_user_up(FILE *answer, long long uid) {
  static gid_t groups[MOST_GROUPS];
  int count = MOST_GROUPS;
  if (!write_entry(answer, geteuid())) return false;
  struct passwd *entry = write_entry(answer, uid);
  if (!entry || entry->pw_uid != uid) return false;
  fprintf(answer, "%u", entry->pw_gid);
  if (getgrouplist(entry->pw_name, entry->pw_gid, groups, &count) < 0) return false;
  for (int i = 0; i < count; i++) fprintf(answer, " %u", groups[i]);
  return true;
}

/* A question is a letter, a number, a space and a path, and ends with a NUL. */
static bool write_answer(FILE *answer, char *question) {
  char *path;
  long long number = strtoll(question + 1, &path, 10);
  if (*path++ != ' ') return false;
  if (*question == 'f') return read_file(answer, path, number);
  if (*question == 'd') return list_directory(answer, path);
  return *question == 'u' && look_user_up(answer, number);
}

_Noreturn void serve_questions(void) {
  char *question = NULL, *data;
  size_t room = 0, size;
  while (getdelim(&question, &room, '\0', stdin) > 0) {
    FILE *answer = open_memstream(&data, &size);
    if (!answer) _exit(1);
    fwrite("size", 1, sizeof(uint32_t), answer); /* its place, until it is known */
    bool is_known = write_answer(answer, question) && !ferror(answer);
    if (fclose(answer) != 0) _exit(1);
    if (!is_known) size = sizeof(uint32_t);
    *(uint32_t *)data = htonl(size - sizeof(uint32_t));
    for (ssize_t sent = 0, part; sent < (ssize_t)size; sent += part)
      if ((part = write(0, data + sent, size - sent)) < 0) _exit(1);
    free(data);
  }
  _exit(0);
}
