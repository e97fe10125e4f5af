#!/usr/bin/env bash
# Times a boot of User-Mode Linux, and a small build inside it: natively, recorded and replayed.
# The native runs use the launcher that `cargo build --release` has made, so all boot in the same way.
set -euo pipefail
release=$(realpath "${CARGO_TARGET_DIR:-$(dirname "$0")/../target}/release")
launcher=$(find "$release/build" -path '*/hindsight-vmm-*/out/boot' -printf '%T@ %p\n' | sort -n | tail -n 1 | cut -d ' ' -f 2-)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export XDG_CACHE_HOME=$work/cache
for number in 1 2 3 4 5; do
    printf '#include <stdio.h>\nint f%d(int x) { return printf("%%d", x); }\n' $number >$number.c
done

seconds() {
    local TIMEFORMAT=%R
    { time "$@" </dev/null &>log; } 2>&1 || { cat log >&2 && return 1; }
}

printf '%-8s %8s %8s %8s\n' '' native record replay
for row in boot=true 'build=gcc -O2 -c *.c'; do
    rm -rf recording cache
    native=$(seconds "$launcher" "$(command -v linux.uml)" -- /bin/sh sh -c "${row#*=}")
    record=$(seconds "$release/hindsight" record -o recording --kernel linux.uml -- sh -c "${row#*=}")
    replay=$(seconds "$release/hindsight" replay recording)
    printf '%-8s %8s %8s %8s\n' "${row%%=*}" "$native" "$record" "$replay"
done
