#!/usr/bin/env bash
# Records and replays the test programs N times (1000), on every pair of platforms and with and without
# --chaos, while LOAD busy loops (one a core) compete. TESTS names the files of tests/ to take them from.
# With STORM=1 every process of each recording gets SIGWINCH from outside, again and again. Keeps the recording of each round trip that fails.
set -euo pipefail

if (($# != 1)); then
    echo 'usage: soak.sh HINDSIGHT' >&2
    exit 2
fi
hindsight=$(realpath "$1") checkout=$(realpath "$(dirname "$0")/..")
rounds=${N:-1000} load=${LOAD:-$(nproc)}
readonly PATIENCE_SECONDS=600

work=$(mktemp -d -t hindsight-soak.XXXXXX) loops=() failures=0 unhappy=0
clean_up() {
    if ((${#loops[@]} > 0)); then kill "${loops[@]}"; fi
    if ((failures == 0)); then rm -rf "$work"; fi
}
trap clean_up EXIT

# Each "GUEST CASE" that the integration tests declare with round_trips!, in a random order.
list_cases() {
    local names files=("$checkout"/tests/*.rs)
    read -ra names <<<"${TESTS:-}"
    if ((${#names[@]} > 0)); then
        files=("${names[@]/#/$checkout/tests/}")
        files=("${files[@]/%/.rs}")
    fi
    awk -F '"' '/^round_trips! /{ guest = $2 } /^}/{ guest = "" } guest && / => "/{ print guest, $2 }' \
        "${files[@]}" | shuf
}

# build GUEST: sets `program`.
build() {
    program=$work/programs/${1%.c}
    [[ ! -x $program ]] || return 0
    mkdir -p "${program%/*}"
    gcc -g -O1 -pthread -D_GNU_SOURCE -I "$checkout/tests/guests" -I "$checkout/vassert-guest/include" \
        "$checkout/tests/guests/$1" -o "$program"
}

digest() {
    grep -m 1 -o '"digest": "[0-9a-f]*"'
}

# signal_tree PID: signals its descendants.
signal_tree() {
    local child children
    read -ra children < <(cat "/proc/$1"/task/*/children) || true
    for child in "${children[@]}"; do
        kill -WINCH "$child" && signal_tree "$child"
    done
}

# round_trip DIRECTORY RECORDER REPLAYER CASE OPTION...: fails with the reason on standard output.
round_trip() {
    local status=0 launcher
    mkdir -p "$1/work"
    # The programs expect to lead a session, as they do in the tests.
    env --default-signal=INT,QUIT -C "$1/work" timeout -k 10 "$PATIENCE_SECONDS" setsid --wait "$hindsight" record --platform "$2" \
        "${@:5}" -o "$1/recording" -- "$program" "$4" </dev/null >"$1/recorded" 2>"$1/record.log" &
    launcher=$!
    while [[ -n ${STORM:-} ]] && kill -0 "$launcher"; do signal_tree "$launcher" || true; done 2>/dev/null
    wait "$launcher" || status=$?
    "$hindsight" info --json "$1/recording" >"$1/info.json" 2>>"$1/record.log"
    if ! grep -q '"complete": true' "$1/info.json" || ((status == 124 || status == 125)); then
        echo "the recorder ended with status $status"
    elif ! timeout -k 10 "$PATIENCE_SECONDS" "$hindsight" replay --platform "$3" --report "$1/report.json" \
        "$1/recording" </dev/null >"$1/replayed" 2>"$1/replay.log"; then
        echo 'the replay failed'
    elif ! cmp -s "$1/recorded" "$1/replayed"; then
        echo 'the output differs'
    elif [[ $(digest <"$1/info.json") != "$(digest <"$1/report.json" || echo none)" ]]; then
        echo 'the digest differs'
    else
        echo "$status"
        return 0
    fi
    return 1
}

platforms=(process)
if "$hindsight" record --platform kvm -o "$work/probe" -- true; then platforms+=(kvm); fi
mapfile -t cases < <(list_cases)
echo "$rounds round trips over ${#cases[@]} cases, on: ${platforms[*]}"
for ((loop = 0; loop < load; loop++)); do
    while kill -0 $$ 2>/dev/null; do :; done &
    loops+=($!)
done

for ((round = 0; round < rounds; round++)); do
    read -r guest name <<<"${cases[round % ${#cases[@]}]}"
    # Each pass over the cases moves every one on to the next pair of platforms.
    pair=$((round % ${#cases[@]} + round / ${#cases[@]})) seed=$SRANDOM
    recorder=${platforms[pair % ${#platforms[@]}]} replayer=${platforms[pair / 2 % ${#platforms[@]}]}
    schedules=('' '' --counted --cores=2 "--chaos=$seed" "--chaos=$seed --cores=4")
    read -ra schedule <<<"${schedules[seed % ${#schedules[@]}]}"
    what="$guest $name, ${schedule[*]:-no options}, $recorder to $replayer"
    build "$guest"
    if result=$(round_trip "$work/$round" "$recorder" "$replayer" "$name" "${schedule[@]}"); then
        # An unfair schedule may break what a program expects of time. That run must replay too.
        if ((result != 0)); then
            echo "note: $what: the program ended with $result: $(tail -n 1 "$work/$round/record.log")"
            unhappy=$((unhappy + 1))
        fi
        chmod -R u+rwX "$work/$round"
        rm -rf "${work:?}/$round"
    else
        echo "FAILED: $what: $result; see $work/$round"
        failures=$((failures + 1))
    fi
    if (((round + 1) % 100 == 0)); then echo "$((round + 1)) done after $SECONDS s"; fi
done
echo "$rounds round trips in $SECONDS s: $failures failed. In $unhappy others the program's status was not 0."
((failures == 0))
