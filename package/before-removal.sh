#!/bin/sh
# After removal nothing is left to run the epilogs that killed jobs owe. dpkg says `remove`, and rpm `0`.
case $1 in
  remove | 0) [ ! -d /var/lib/csupervisor ] || /usr/bin/csupervisor recover --state-dir /var/lib/csupervisor ;;
esac
exit 0
