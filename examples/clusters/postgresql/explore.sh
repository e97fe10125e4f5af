#!/bin/sh
# Usage: explore.sh off|on [OPTION...], which is the setting of fsync. The database lies in a temporary directory.
set -eu
here=$(dirname "$(realpath "$0")") fsync=${1:?give off or on}
shift
programs=$(dirname "$(find /usr/lib/postgresql -name initdb | sort -V | tail -n 1)")
data=${TMPDIR:-/tmp}/hindsight-example-postgresql-$(id -u)
# PostgreSQL refuses to run as root.
as=
[ "$(id -u)" != 0 ] || as='setpriv --reuid nobody --regid nogroup --clear-groups'
if [ ! -e "$data" ]; then
    cd /
    $as "$programs/initdb" --no-sync --auth trust --username postgres --locale C --wal-segsize 1 "$data" >/dev/null
    echo 'host all all 10.0.0.0/24 trust' | $as tee -a "$data/pg_hba.conf" >/dev/null
    echo 'create table numbers (n int)' | $as "$programs/postgres" --single -D "$data" postgres >/dev/null
    cd - >/dev/null
fi
server="$programs/postgres -D '$data' -h '*' -k '' -c shared_buffers=16MB -c fsync=$fsync"
exec "${HINDSIGHT:-hindsight}" explore --faults power-loss --faults-from 1 --faults-until 4 --max-faults 2 "$@" \
    --node "db=cd / && rm -f '$data/postmaster.pid' && exec $as $server" -- "$here/check.sh" "$programs/psql"
