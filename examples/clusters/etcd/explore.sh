#!/bin/sh
# Usage: explore.sh serializable|linearizable [OPTION...]
set -eu
here=$(dirname "$(realpath "$0")") reads=${1:?give serializable or linearizable}
shift
member() {
    echo "exec ${ETCD:-etcd} --name $1 --data-dir /var/tmp/etcd-$1 --log-level panic --logger zap" \
        "--listen-peer-urls http://$2:2380 --initial-advertise-peer-urls http://$2:2380" \
        "--listen-client-urls http://$2:2379 --advertise-client-urls http://$2:2379" \
        "--initial-cluster a=http://10.0.0.2:2380,b=http://10.0.0.3:2380,c=http://10.0.0.4:2380"
}
exec "${HINDSIGHT:-hindsight}" explore --faults partition --faults-from 3 --env PYTHONHASHSEED=0 "$@" \
    --node "a=$(member a 10.0.0.2)" --node "b=$(member b 10.0.0.3)" --node "c=$(member c 10.0.0.4)" \
    -- /usr/bin/python3 "$here/check.py" "$reads"
