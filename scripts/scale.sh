#!/usr/bin/env bash
# Records and replays many threads and many processes. Each load runs for one round and for ten, and
# the longer run must need no more descriptors, helper processes or memory than the shorter one.
# THREADS is the number at once, and PROCESSES the number in all ten rounds.
set -euo pipefail
cd "$(dirname "$0")/.."

hindsight=${HINDSIGHT:-${CARGO_TARGET_DIR:-target}/release/hindsight}
threads=${THREADS:-1000}
processes=${PROCESSES:-10000}
# Sampling misses short peaks, and buffers take a while to reach their size.
readonly SPARE_DESCRIPTORS=16 SPARE_HELPERS=4 SPARE_KIB=16384
# A long replay also keeps up to 4 checkpoints. Each holds a few descriptors, helpers and MiB.
readonly CHECKPOINT_SPARE=$((4 * 3))

fail() {
    echo "scale.sh: $1" >&2
    exit 1
}

clean_up() {
    if [[ -n $pid ]]; then kill -KILL "$pid" 2>/dev/null || true; fi
    rm -rf "$out"
}

# Runs Hindsight, and sets the peaks: descriptors, helpers and kib.
measure() {
    local started=$SECONDS open children name value
    descriptors=0 helpers=0 kib=0
    "$hindsight" "$@" &
    pid=$!
    while kill -0 "$pid" 2>/dev/null; do
        open=(/proc/"$pid"/fd/*)
        read -ra children <<<"$(cat /proc/"$pid"/task/*/children 2>/dev/null)"
        descriptors=$((${#open[@]} > descriptors ? ${#open[@]} : descriptors))
        helpers=$((${#children[@]} > helpers ? ${#children[@]} : helpers))
        while read -r name value _; do
            if [[ $name == VmHWM: ]]; then kib=$value; fi
        done <<<"$(cat "/proc/$pid/status" 2>/dev/null)"
        sleep 0.05
    done
    wait "$pid" || fail "hindsight $* ended with status $?"
    pid='' seconds=$((SECONDS - started))
}

row() {
    printf '%-22s %-7s %8s %12s %8s %11s\n' "$@"
}

# check KIND COUNT
check() {
    local verb rounds allowed recording extra=0
    for verb in record replay; do
        for rounds in 1 10; do
            recording=$out/$1-$rounds
            if [[ $verb == record ]]; then
                measure record -o "$recording" -- "$out/scale" "$1" "$rounds" "$2"
            else
                measure replay "$recording"
                extra=$CHECKPOINT_SPARE
            fi
            row "$rounds x $2 $1" "$verb" "$seconds" "$descriptors" "$helpers" "$kib"
            if ((rounds == 1)); then
                allowed=($((descriptors + SPARE_DESCRIPTORS + extra)) $((helpers + SPARE_HELPERS + extra))
                    $((kib + SPARE_KIB + extra * 1024)))
            elif ((descriptors > allowed[0] || helpers > allowed[1] || kib > allowed[2])); then
                grown+=("$verb of $1")
            fi
        done
    done
}

[[ $threads =~ ^[1-9][0-9]*$ ]] || fail 'THREADS must be a positive number'
[[ $processes =~ ^[1-9][0-9]+$ ]] || fail 'PROCESSES must be a number from 10 on'
out=$(mktemp -d) pid='' grown=()
trap clean_up EXIT
gcc -O1 -pthread -D_GNU_SOURCE -Itests/guests tests/guests/tree/scale.c -o "$out/scale"

row load verb seconds descriptors helpers 'peak KiB'
check threads "$threads"
check processes $((processes / 10))
((${#grown[@]} == 0)) || fail "these grew with the load: ${grown[*]}"
