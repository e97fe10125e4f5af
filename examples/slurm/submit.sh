#!/usr/bin/env bash
# submit.sh REC DIR SHARDS [REPLAY-OPTION...]
#
# Replays REC as a Slurm array, and then merges the reports into DIR/report.json and DIR/junit.xml.
# Prints the id of the job that merges, whose status is the replay's. Every node must see REC, DIR
# and `hindsight`. Variables such as SBATCH_PARTITION and SBATCH_TIMELIMIT apply as usual.
set -euo pipefail
if (($# < 3)); then
    echo "usage: $0 REC DIR SHARDS [REPLAY-OPTION...]" >&2
    exit 2
fi
here=$(dirname "$(realpath "$0")")
recording=$(realpath --canonicalize-existing "$1")
shards=$3
mkdir -p "$2"
results=$(realpath "$2")
shift 3

array=$(sbatch --parsable --chdir="$results" --array="1-$shards" "$here/shard.sbatch" "$recording" "$@")
# A shard that finds a failure ends with 1, and one of an incomplete recording with 5, so
# this waits for any ending.
sbatch --parsable --chdir="$results" --dependency="afterany:${array%%;*}" "$here/merge.sbatch" "$shards"
