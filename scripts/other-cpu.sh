#!/usr/bin/env bash
# Records programs on this CPU, and replays them in QEMU on an emulated one of the other vendor.
# CPU names QEMU's model, and LEVEL is the value of --cpu to record with.
set -euo pipefail

if (($# != 1)); then
    echo 'usage: other-cpu.sh HINDSIGHT' >&2
    exit 2
fi
checkout=$(realpath "$(dirname "$0")/..")
if grep -q GenuineIntel /proc/cpuinfo; then cpu=${CPU:-EPYC}; else cpu=${CPU:-Haswell-noTSX}; fi

# Of /tmp, the emulated machine sees only its working directory.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$1" "$work/hindsight"
cd "$work"
cp -r "$checkout/tests/formats/1" recordings
# QEMU raises no SIMD exception, even with no Hindsight.
rm -r recordings/simd

# record NAME COMMAND...
record() {
    ./hindsight record --cpu "${LEVEL:-x86-64-v3}" -o "recordings/$1" -- "${@:2}" >/dev/null </dev/null
}

# record_cases DIRECTORY/GUEST CASE...
record_cases() {
    local case name=${1/\//-}
    gcc -O1 -pthread -D_GNU_SOURCE -I "$checkout/tests/guests" -I "$checkout/vassert-guest/include" \
        "$checkout/tests/guests/$1.c" -o "$name" -lm
    for case in "${@:2}"; do record "$name-$case" "./$name" "$case"; done
}

record pipeline sh -c 'seq 20000 | sort -r | gzip | sha256sum'
record mathematics awk 'BEGIN { for (i = 1; i < 2000; i++) print sin(i) * exp(1 / i) / sqrt(i) + log(i) ^ 1.5 }'
record_cases process/threads locked
record_cases process/signals actions
record_cases process/faults memory single_step retried
record_cases assertions/threads handler
record_cases assertions/stores vectors atomics saved_state

# A replay checks the registers at every event and the digest of every process's memory.
# It evaluates the assertions too, but for two frozen recordings whose assertions are meant to fail.
cat >replay.sh <<'END'
grep -m 2 -E '^(vendor_id|model name)' /proc/cpuinfo
status=0
for recording in recordings/*; do
    case $recording in
        */asserting | */sources.pack) set -- --no-asserts ;;
        *) set -- ;;
    esac
    if ./hindsight replay --platform process "$@" "$recording" >/dev/null 2>/tmp/errors; then
        echo "same: $recording"
    else
        echo "FAILED with status $?: $recording"
        cat /tmp/errors
        status=1
    fi
done
exit "$status"
END
echo "Recorded on:$(grep -m 1 '^model name' /proc/cpuinfo | cut -d : -f 2-). Replaying on:"
"$checkout/scripts/in-qemu.sh" --cpu="$cpu" -- \
    env XDG_CACHE_HOME=/tmp/cache sh replay.sh
