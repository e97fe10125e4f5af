#!/bin/sh
# Usage: explore.sh [OPTION...], which go to `hindsight explore`.
set -eu
build=$(dirname "$(realpath "$0")")/build
mkdir -p "$build"
cc -O1 -g -o "$build/workload" "$build/../workload.c" -lsqlite3
exec "${HINDSIGHT:-hindsight}" explore "$@" -- "$build/workload" /tmp/example.db
