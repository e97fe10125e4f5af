#!/usr/bin/env bash
# Finds a buffer overflow in Apache twice: with the heap detector in the server as it comes, and with
# an assertion and its blame. Succeeds if both name a line of the module. REQUESTS sets the length of each run.
set -euo pipefail
cd "$(dirname "$0")/.."

target=${CARGO_TARGET_DIR:-target}
hindsight=$target/release/hindsight
example=examples/apache-apr
out=$target/demo
requests=${REQUESTS:-2000}

step() {
    printf '\n== %s\n' "$1"
}

fail() {
    echo "The demo failed: $1" >&2
    exit 1
}

choose_platform() {
    local reason
    if [[ -n ${HINDSIGHT_PLATFORM:-} ]]; then
        platform=$HINDSIGHT_PLATFORM
    elif reason=$("$hindsight" record --platform kvm -o "$out/probe" -- true 2>&1); then
        platform=kvm
    else
        printf '%s\nSo the demo uses the process platform.\n' "$reason"
        platform=process
    fi
    rm -rf "$out/probe"
}

# The first FIELD after the report's blame, which is that of the likeliest writer's innermost frame.
blamed() {
    sed -n '/"blame": \[/,$ s/^ *"'"$1"'": "\{0,1\}\([^"]*\)"\{0,1\},$/\1/p' "$out/report.json" | sed -n 1p
}

# record NAME URL LIBRARY
record() {
    "$example/serve.sh" -b "$out/build" -n "$requests" -u "$2" "$3" \
        "$hindsight" record --platform "$platform" -o "$out/$1" --
}

step 'Building Hindsight, the detector and the Apache module'
cargo build --release --locked --target-dir "$target"
rm -rf "$out"
# By a relative path, because make cannot cope with a space in the checkout's.
make -s -C "$example" BUILD="$(realpath -m --relative-to "$example" "$out/build")"
choose_platform

step "Recording Apache as it comes on the $platform platform. One of $requests requests is for /greeting/loudly"
record plain /greeting/loudly none

step 'Replaying with the heap detector. The program has no assertion'
status=0
"$hindsight" replay --on-failure report --report "$out/finding.json" --detect heap \
    --allocator 'apr_palloc(pool, size)' --allocator 'apr_pool_clear(pool)' \
    --allocator 'apr_pool_destroy(pool)' "$out/plain" || status=$?
((status == 1)) || fail "the replay ended with status $status, not with a finding."
grep -q '^      "file": ".*mod_greeting.c"' "$out/finding.json" || fail 'the finding is not in the module.'

step 'Recording it with a library that asserts its pools are whole, and only sound requests'
record clean /greeting vassert

step 'Replaying with the assertions, which check every guard at every allocation'
"$hindsight" replay --on-failure report "$out/clean" || fail 'the sound run did not replay clean.'

step 'Recording it again, with one request for /greeting/loudly. Apache notices nothing'
record overflow /greeting/loudly vassert

step 'Replaying up to the overflow'
if [[ -t 0 && -t 1 ]]; then echo 'gdb will open there. Try "blame", and leave with "quit".'; fi
status=0
"$hindsight" replay --report "$out/report.json" "$out/overflow" || status=$?
((status == 1)) || fail "the replay ended with status $status, not with a failed assertion."
grep -q 'overflow of the' "$out/report.json" || fail 'an assertion failed, but not at the overflow.'

[[ $(blamed file) == *mod_greeting.c ]] || fail 'the overflow was found, but not traced to the module.'
line=$(blamed line)

step 'Found the instruction that overflowed'
printf 'To open gdb there: %q debug --at blame %q\n\n' "$hindsight" "$out/overflow"
echo "$example/mod_greeting.c:$line:$(sed -n "${line}p" "$example/mod_greeting.c")"
