#!/usr/bin/env bash
# Runs the detectors on real programs beside Valgrind: what each finds, and the seconds that each takes.
# Hindsight's are those of the whole `replay`. Give names to choose programs; VALGRIND=no leaves it out.
set -euo pipefail

here=$(cd "$(dirname "$0")" && pwd)
hindsight=$(realpath "${HINDSIGHT:-target/release/hindsight}")
work=${WORK:-$(mktemp -d)}
[[ -n ${WORK:-} ]] || trap 'rm -rf "$work"' EXIT
export XDG_CACHE_HOME=$work/cache LC_ALL=C PATH=/usr/bin:/bin:$PATH
mkdir -p "$work"
cd "$work"

declare -A programs=(
    [gzip]='gzip -6kf text'
    [bzip2]='bzip2 -9kf text'
    [xz]='xz -1kf -T2 --block-size=1MiB text'
    [zstd]='zstd -9qf -T2 text'
    [pigz]='pigz -kf -p4 text'
    [sort]='sort --parallel=2 -o sorted text'
    [sqlite3]='sqlite3 -bail -init work.sql :memory: .quit'
    [python3]='python3 work.py 40'
    [python3-threads]='python3 threads.py'
    [perl]='perl work.pl 40'
    [lua]='lua5.4 work.lua 50'
    [git]='git -C repository grep -c --threads=4 -e 1 HEAD'
    [git-repack]='git -C repository repack -adfq --threads=2'
    [bash]='bash loop.sh'
    [redis]='./redis-server redis.conf'
    [g++]='g++ -O1 -S -o /dev/null small.cpp'
    [threads.cpp]='./threads 100'
    [rayon]='build/release/concurrent rayon 1000000'
    [tokio]='build/release/concurrent tokio 300'
)

prepare() {
    awk 'BEGIN { for (i = 1; i < 500000; i++) print (s = (s + i) * 16807 % 2147483647) % 100003, i % 977 }' >text
    cp "$here"/../overhead/programs/work.{py,pl,lua} "$here/threads.py" .
    sed 's/:size/100000/' "$here/../overhead/programs/work.sql" >work.sql
    # shellcheck disable=SC2016
    echo 'for ((i = 0; i < 30000; i++)); do a[i % 99]=${a[i % 7]:0:9}$i; done; echo "$(echo "${a[5]}" | rev)"' >loop.sh
    printf '#include <map>\n#include <string>\nint f(std::map<std::string, int> &m) { return m["a"]++; }\n' >small.cpp
    printf 'port 0\nunixsocket redis.socket\nappendonly yes\nlazyfree-lazy-user-flush yes\nloglevel warning\n' >redis.conf
    # It is the server under another name, and its package starts no service.
    ln -sf "$(command -v redis-check-rdb)" redis-server
    g++ -std=c++17 -O2 -g -pthread "$here/threads.cpp" -o threads
    cargo build -q --locked --release --manifest-path "$here/concurrent/Cargo.toml" --target-dir build
    git init -q repository
    (cd repository && split -l 3000 ../text && git add . && git -c user.name=bench -c user.email=bench commit -qm text)
    touch prepared
}

drive_redis() {
    until redis-cli -s redis.socket ping >/dev/null 2>&1; do sleep 0.1; done
    redis-benchmark -s redis.socket -q -n 10000 -r 10000 -P 20 -t set,get,lpush,sadd,zadd >/dev/null
    redis-cli -s redis.socket flushall >/dev/null
    redis-cli -s redis.socket shutdown nosave
}

# Prints the seconds that a command takes, whatever its status.
seconds() {
    local start=$EPOCHREALTIME
    "$@" </dev/null >output 2>errors || true
    awk "BEGIN { printf \"%.2f\", $EPOCHREALTIME - $start }"
}

# Runs the program after the given words.
under() {
    local words
    read -ra words <<<"${programs[$name]}"
    if [[ $name == redis ]]; then
        rm -rf appendonlydir
        drive_redis &
    fi
    "$@" "${words[@]}" || true
    wait
}

detect() {
    local time
    time=$(seconds "$hindsight" replay --no-progress --keep-going --detect "$1" --report "$name.$1.json" "$name.recording")
    cp errors "$name.$1.txt"
    grep -q '"detected"' "$name.$1.json" || { cat errors >&2 && return 1; }
    printf ' %7s %5s' "$time" "$(grep -c '^      "site": ' "$name.$1.json" || true)"
}

valgrind_too() {
    [[ ${VALGRIND:-} != no ]] || return 0
    printf ' %9s' "$(seconds under valgrind --trace-children=yes "$@")"
    cp errors "$name.${1#--tool=}.txt"
    awk '/ERROR SUMMARY/ { contexts += $7 } END { printf " %5d", contexts }' errors
}

[[ -e prepared ]] || prepare
(($#)) || mapfile -t all < <(printf '%s\n' "${!programs[@]}" | sort)
printf '%-16s %6s %13s %15s %13s %15s\n' program native heap,leaks memcheck races Helgrind
for name in "$@" "${all[@]}"; do
    printf '%-16s %6s' "$name" "$(seconds under env)"
    rm -rf "$name.recording"
    seconds under "$hindsight" record -o "$name.recording" -- >/dev/null
    detect heap,leaks
    valgrind_too --tool=memcheck --leak-check=full --errors-for-leak-kinds=definite
    detect races
    valgrind_too --tool=helgrind
    echo
done
