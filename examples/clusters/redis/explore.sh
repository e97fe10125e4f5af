#!/bin/sh
# Usage: explore.sh asynchronous|wait [OPTION...]
set -eu
here=$(dirname "$(realpath "$0")") writes=${1:?give asynchronous or wait}
shift
exec "${HINDSIGHT:-hindsight}" explore --faults partition --faults-from 3 --faults-until 15 --env PYTHONHASHSEED=0 "$@" \
    --node "a='$here/node.sh'" --node "b='$here/node.sh'" --node "c='$here/node.sh'" \
    -- /usr/bin/python3 "$here/check.py" "$writes"
