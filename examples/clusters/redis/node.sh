#!/bin/sh
# A server and a Sentinel. The first primary is a.
set -eu
mkdir -p "/var/tmp/redis-${HINDSIGHT_NODE:?this runs only in a simulation}"
cd "/var/tmp/redis-$HINDSIGHT_NODE"
printf '%s\n' 'protected-mode no' 'save ""' 'repl-diskless-sync-delay 0' 'logfile server.log' >server.conf
[ "$HINDSIGHT_NODE" = a ] || echo 'replicaof 10.0.0.2 6379' >>server.conf
printf '%s\n' 'protected-mode no' 'sentinel monitor main 10.0.0.2 6379 2' \
    'sentinel down-after-milliseconds main 1000' 'sentinel failover-timeout main 3000' >sentinel.conf
redis-server "$PWD/sentinel.conf" --sentinel &
exec redis-server "$PWD/server.conf"
