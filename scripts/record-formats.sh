#!/usr/bin/env bash
# Records a program of tests/formats/ into DIRECTORY/NAME, and prints the digest for tests/formats.rs.
# This is how tests/formats/1/ was made. Those are never made again: only add new ones.
# CPU=x86-64-v3 is for a program that needs it.
set -euo pipefail

if (($# < 3)); then
    echo 'usage: record-formats.sh HINDSIGHT DIRECTORY NAME...' >&2
    exit 2
fi
hindsight=$(realpath "$1") directory=$(realpath "$2") checkout=$(realpath "$(dirname "$0")/..")
shift 2

# A recording holds its working directory, so this one has a name that says nothing of the machine.
work=/tmp/hindsight-formats
mkdir "$work"
trap 'rm -rf "$work"' EXIT
cd "$work"

for name in "$@"; do
    gcc -O1 -Wall -Wextra -Werror -ffreestanding -nostdlib -static -no-pie -s -fno-ident -mno-red-zone \
        -fomit-frame-pointer -fno-stack-protector -fno-asynchronous-unwind-tables -fcf-protection=none \
        -Wl,--build-id=none,-z,noseparate-code -ffile-prefix-map="$checkout/=" -I "$checkout/vassert-guest/include" \
        "$checkout/tests/formats/$name.c" -o "$name"
    status=0
    env -i "$hindsight" record --platform process --cpu "${CPU:-x86-64-v2}" --label "$name" -o "$directory/$name" \
        -- "./$name" </dev/null | cat || status=$?
    "$hindsight" verify "$directory/$name"
    echo "$name ended with status $status, and has the$("$hindsight" info --json "$directory/$name" | grep '"digest"')"
done
