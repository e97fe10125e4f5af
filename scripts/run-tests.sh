#!/usr/bin/env bash
# Runs every test. Cargo runs one file of tests at a time, and many tests wait, so two halves run side by side.
set -euo pipefail
cd "$(dirname "$0")/.."

# The runtime is built only for a guest.
tests=(cargo test --workspace --exclude hindsight-runtime --exclude hindsight-gate --locked --no-fail-fast)
"${tests[@]}" --no-run
log=$(mktemp)
trap 'rm -f "$log"' EXIT
status=0
# A job in the background would pass an ignored SIGINT on to the tests.
env --default-signal=INT,QUIT "${tests[@]}" --lib --bins --test '[!a-h]*' >"$log" 2>&1 &
"${tests[@]}" --test '[a-h]*' || status=$?
wait $! || status=$?
cat "$log"
"${tests[@]}" --doc || status=$?
exit "$status"
