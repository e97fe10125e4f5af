#!/usr/bin/env bash
# Searches each program here for its race, and then its mended twin for as many runs as RUNS says.
# It fails if a race is missed or a twin fails. It needs gcc, cargo and a JDK.
set -euo pipefail
cd "$(dirname "$0")"
readonly RUNS=${RUNS:-200}
hindsight=$(command -v "${HINDSIGHT:-hindsight}")
export XDG_DATA_HOME=$PWD/build/data

mkdir -p build
gcc -O1 -g -pthread -o build/threads threads.c
javac -d build Seats.java
cargo build --quiet --release --locked --manifest-path rust/Cargo.toml --target-dir build

search() {
    local status=0
    "$hindsight" explore --report build/report.json -- "$@" </dev/null &>build/log || status=$?
    if ((status != 1)); then cat build/log && return 1; fi
    echo "$*: found in $(sed -n 's/^  "runs": \([0-9]*\).*/\1/p' build/report.json) runs"
    "$hindsight" explore --runs "$RUNS" -- "$@" mended </dev/null
}

search build/threads 20
search build/threads 100
search build/release/tokio-stock
search build/release/rayon-histogram
search java -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -cp build Seats
