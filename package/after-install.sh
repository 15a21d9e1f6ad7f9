#!/bin/sh
# A template that started as the files were swapped may hold parts of two releases. A new ctime on this file retires it.
chmod 644 /usr/lib/csupervisor/lib/packages/csupervisor/craned/start/front.py
