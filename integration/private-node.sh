#!/bin/bash
# Usage: private-node.sh COMMAND [ARG...]
#
# Runs COMMAND as root on a throw-away compute node, so that craned's fixed paths, ports and users can be
# used without touching the machine's own. The exit status is COMMAND's, or 125 if no node can be made.
#
#   cgroups    /sys/fs/cgroup shows fresh children of the caller's cgroups. On v2 the processes live in
#              /init.scope and the root hands down every controller, as under systemd.
#   files      Writes to /dev/shm, /etc, /home, /run, /tmp and /var vanish with the node. The repository, the
#              working directory and the colon-separated directories of PRIVATE_NODE_SHARE stay shared.
#   users      alice (1000, also in the group lab, 2000) and bob (1001).
#   network    Loopback only. This host is node1; ctld and login1 are aliases, also under crane.test.
#   processes  Their own pid namespace, whose init reaps orphans. All of them end with COMMAND.
#
# /run/private-node exists inside the node and nowhere else.
set -euo pipefail

self=$(readlink -f "${BASH_SOURCE[0]}")
craned_paths=(/tmp/crane /var/crane /etc/crane /var/lib/csupervisor)

die() {
  echo "private-node: $*" >&2
  exit 125
}

pure_v2() { [ -e /sys/fs/cgroup/cgroup.controllers ]; }

hand_down_controllers() {
  local controller
  for controller in $(<"$1/cgroup.controllers"); do
    echo "+$controller" >"$1/cgroup.subtree_control"
  done
}

# A process that v1 has frozen does not die, and its pid namespace waits for it.
thaw() {
  local state
  find "$@" -name freezer.state 2>/dev/null | while read -r state; do
    echo THAWED 2>/dev/null >"$state" || true
  done
}

# --- Outside ---------------------------------------------------------------------------------------------

# Prints "CONTROLLERS MOUNT-POINT DIRECTORY" for each mounted hierarchy that holds this process.
own_cgroups() {
  awk '
    FILENAME ~ /cgroup$/ {
      split($0, part, ":")
      path[part[2] == "" ? "v2" : part[2]] = substr($0, length(part[1] part[2]) + 3)
      next
    }
    $(NF - 2) ~ /^cgroup2?$/ && $5 ~ /^\/sys\/fs\/cgroup/ {
      for (name in path) {
        if ($(NF - 2) == "cgroup2" ? name != "v2" : !index("," $NF ",", "," name ",")) continue
        root = $4 == "/" ? "" : $4
        if (index(path[name] "/", root "/") == 1) print name, $5, $5 substr(path[name], length(root) + 1)
      }
    }' /proc/$$/cgroup /proc/$$/mountinfo
}

# v2 gives no controllers to the children of a cgroup that holds processes, such as a login's scope.
find_v2_controllers() {
  local own
  read -r _ _ own < <(own_cgroups)
  if [ -n "${PRIVATE_NODE_DELEGATED:-}" ]; then
    mkdir "$own/outside"
    echo $$ >"$own/outside/cgroup.procs"
    hand_down_controllers "$own"
  elif ! grep -qw memory "$own/cgroup.subtree_control"; then
    [ -d /run/systemd/system ] || die "$own hands down no controllers, and there is no systemd to ask"
    PRIVATE_NODE_DELEGATED=1 exec systemd-run --quiet --scope -p Delegate=yes "$self" "$@"
  fi
  hierarchies="v2 /sys/fs/cgroup $own"
}

make_cgroups() {
  local parent child file name=private-node.$$.$RANDOM
  while read -r _ _ parent; do
    child=${parent%/}/$name
    mkdir "$child" || die "cannot make a cgroup in $parent"
    children+=("$child")
    if [ -e "$child/tasks" ] && [ -e "$child/cpuset.cpus" ]; then
      for file in cpuset.cpus cpuset.mems; do cat "$parent/$file" >"$child/$file"; done
    fi
  done <<<"$hierarchies"
}

remove_node() {
  local child
  [ -z "$node" ] || { kill -KILL "$node" && wait "$node"; } 2>/dev/null || true
  for child in "${children[@]}"; do thaw "$child"; done
  for child in "${children[@]}"; do
    for _ in {1..200}; do
      find "$child" -depth -type d -exec rmdir {} + 2>/dev/null && continue 2
      sleep 0.05
    done
    echo "private-node: cannot remove $child" >&2
  done
}

outside() {
  [ $# -gt 0 ] || die "usage: private-node.sh COMMAND [ARG...]"
  [ ! -e /run/private-node ] || exec "$@"
  [ "$(id -u)" = 0 ] || die "needs root"
  unshare --mount --cgroup --net --pid --uts --fork true || die "this machine allows no new namespaces"
  if pure_v2; then find_v2_controllers "$@"; else hierarchies=$(own_cgroups); fi
  [ -n "$hierarchies" ] || die "no cgroups are mounted under /sys/fs/cgroup"

  children=() node=
  trap remove_node EXIT
  trap 'exit 129' HUP
  trap 'exit 143' TERM
  trap : INT # A terminal sends it to COMMAND too, which may want time to wind down.
  make_cgroups
  (
    # The shell makes a background job ignore INT and QUIT, which COMMAND must not inherit.
    exec env -u PRIVATE_NODE_DELEGATED --default-signal=INT,QUIT setpriv --pdeathsig KILL \
      unshare --mount --net --pid --uts --ipc --kill-child --mount-proc \
      "$self" --enter "$(printf '%s\n' "${children[@]}")" "$hierarchies" "$@"
  ) <&0 &
  node=$!
  local status
  while :; do
    wait "$node" && status=0 || status=$?
    kill -0 "$node" 2>/dev/null || break
  done
  node=
  exit "$status"
}

# --- Inside ----------------------------------------------------------------------------------------------

# Only process 1 enters: on v2 the waiting unshare would keep the node's root from handing down controllers.
enter() {
  [ $$ = 1 ] || die "--enter is not for callers"
  local child
  while read -r child; do echo 1 >"$child/cgroup.procs"; done <<<"$1"
  shift
  exec unshare --cgroup "$self" --init "$@"
}

mount_cgroups() {
  local controllers point controller
  umount --lazy /sys/fs/cgroup
  if [[ $1 == "v2 /sys/fs/cgroup "* ]]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir /sys/fs/cgroup/init.scope
    echo 1 >/sys/fs/cgroup/init.scope/cgroup.procs
    hand_down_controllers /sys/fs/cgroup
    return
  fi
  mount -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
  while read -r controllers point _; do
    mkdir "$point"
    case $controllers in
      v2) mount -t cgroup2 cgroup2 "$point" ;;
      name=*) mount -t cgroup -o "none,$controllers" cgroup "$point" ;;
      *) mount -t cgroup -o "$controllers" cgroup "$point" ;;
    esac
    if [[ $controllers == *,* ]]; then
      for controller in ${controllers//,/ }; do
        [ -e "/sys/fs/cgroup/$controller" ] || ln -s "${point##*/}" "/sys/fs/cgroup/$controller"
      done
    fi
  done <<<"$1"
}

mount_files() {
  local directory path fd shared=() fds=() extra
  IFS=: read -ra extra <<<"${PRIVATE_NODE_SHARE:-}"
  for directory in "${self%/*/*}" "$PWD" "${extra[@]}"; do
    directory=$(readlink -f "$directory")
    for path in "${craned_paths[@]}"; do
      [[ $directory/ != "$path"/* ]] || die "$directory is inside $path, which the node needs for itself"
    done
    case $directory in
      /var/lib | /home/alice | /home/bob) ;;
      /etc/?* | /home/?* | /run/?* | /tmp/?* | /var/?*)
        exec {fd}<"$directory"
        shared+=("$directory") fds+=("$fd")
        ;;
    esac
  done

  mount -t tmpfs -o mode=755 tmpfs /run
  for directory in /etc /home /tmp /var; do
    path=/run/private-node$directory
    mkdir -p "$path/upper" "$path/work"
    chmod --reference="$directory" "$path/upper"
    mount -t overlay -o "lowerdir=$directory,upperdir=$path/upper,workdir=$path/work" overlay "$directory"
  done
  mount -t tmpfs -o nosuid,nodev tmpfs /dev/shm
  rm -rf "${craned_paths[@]}"
  mkdir /etc/crane /var/crane
  for path in alice:1000 bob:1001; do
    mkdir -p "/home/${path%:*}"
    mount -t tmpfs -o "mode=755,uid=${path#*:},gid=${path#*:}" tmpfs "/home/${path%:*}"
  done

  for path in "${!shared[@]}"; do
    fd=${fds[path]}
    mkdir -p "${shared[path]}"
    mount --no-canonicalize --rbind "/proc/self/fd/$fd" "${shared[path]}"
    exec {fd}<&-
  done
  cd "$PWD"
}

# Replaces the file, since the machine's may be a link to somewhere that is not private.
replace() {
  cat >"$1.new"
  mv "$1.new" "$1"
}

name_users_and_hosts() {
  local others='$1 !~ /^(alice|bob|lab)$/ && $3 !~ /^(1000|1001|2000)$/'
  replace /etc/passwd <<END
$(awk -F: "$others" /etc/passwd)
alice:x:1000:1000::/home/alice:/bin/bash
bob:x:1001:1001::/home/bob:/bin/bash
END
  replace /etc/group <<END
$(awk -F: "$others" /etc/group)
alice:x:1000:
bob:x:1001:
lab:x:2000:alice
END
  replace /etc/hosts <<END
127.0.0.1 localhost
127.0.0.1 node1 node1.crane.test
127.0.0.1 ctld ctld.crane.test
127.0.0.1 login1 login1.crane.test
END
  echo node1 >/proc/sys/kernel/hostname
}

# As process 1, the shell reaps every orphan while it waits for COMMAND.
init() {
  [ $$ = 1 ] || die "--init is not for callers"
  local mask status=0
  mask=$(umask)
  umask 022
  trap 'die "cannot set the node up"' ERR
  set -E
  mount_cgroups "$1"
  shift
  mount_files
  name_users_and_hosts
  PATH=$PATH:/usr/sbin:/sbin ip link set lo up
  trap - ERR
  umask "$mask"
  trap : INT
  "$@" || status=$?
  kill -KILL -1 2>/dev/null || true
  thaw /sys/fs/cgroup
  exit "$status"
}

case ${1:-} in
  --enter) enter "${@:2}" ;;
  --init) init "${@:2}" ;;
  *) outside "$@" ;;
esac
