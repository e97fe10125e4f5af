#!/bin/sh
# Two containers on a bridge. The client does not wait for the server to listen, unless there is an argument.
# It needs root, and changes the machine's network, so it is for `hindsight explore --kernel` alone.
set -eu
here=$(dirname "$(realpath "$0")")
grep -q 'User Mode Linux' /proc/cpuinfo || { echo 'run this with --kernel linux.uml' >&2 && exit 2; }

ip link add bridge0 up type bridge
mount -t tmpfs none /run
for number in 1 2; do
    ip netns add "net$number"
    ip link add "port$number" master bridge0 up type veth peer name eth0 netns "net$number"
    ip -netns "net$number" address add "10.0.0.$number/24" dev eth0
    ip -netns "net$number" link set eth0 up
    mkdir "/sys/fs/cgroup/container$number"
done

# container NUMBER COMMAND...
container() (
    number=$1 && shift
    echo 0 >"/sys/fs/cgroup/container$number/cgroup.procs"
    exec nsenter --net="/run/netns/net$number" unshare --pid --mount-proc --uts --ipc --fork "$@"
)

mkfifo /run/listening
container 1 "$here/greeting.pl" serve 3<>/run/listening &
if [ $# -gt 0 ]; then read -r _ </run/listening; fi
container 2 "$here/greeting.pl" 10.0.0.1
