#!/bin/sh
# Inserts numbers, and after the faults looks for each acknowledged one.
: "${HINDSIGHT_NODE:?this runs only in a simulation}"
psql=$1 acknowledged=0 count=0
ask() {
    PGCONNECT_TIMEOUT=2 timeout 5 "$psql" -XqAt -h db -U postgres -c "$1" 2>/dev/null
}
for number in $(seq 8); do
    sleep 0.5
    if ask "insert into numbers values ($number)"; then acknowledged=$acknowledged,$number count=$((count + 1)); fi
done
for _ in $(seq 30); do
    sleep 1
    found=$(ask "select count(*) from numbers where n in ($acknowledged)") || continue
    echo "$count acknowledged, $found found"
    exit $((found != count))
done
echo 'the database does not come back' >&2
exit 1
