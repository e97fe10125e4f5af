#!/usr/bin/env bash
# Times a boot of User-Mode Linux, and a small build inside it: natively, recorded and replayed.
# QEMU also records the same work in an x86 kernel, if it is installed and can read $VMLINUZ.
# The native runs use the launcher that `cargo build --release` has made, so all boot in the same way.
set -euo pipefail
release=$(realpath "${CARGO_TARGET_DIR:-$(dirname "$0")/../target}/release")
launcher=$(find "$release/build" -path '*/hindsight-vmm-*/out/boot' -printf '%T@ %p\n' | sort -n | tail -n 1 | cut -d ' ' -f 2-)
vmlinuz=$(realpath -m "${VMLINUZ:-/boot/vmlinuz-$(uname -r)}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export XDG_CACHE_HOME=$work/cache
for number in 1 2 3 4 5; do
    printf '#include <stdio.h>\nint f%d(int x) { return printf("%%d", x); }\n' $number >$number.c
done

seconds() {
    local TIMEFORMAT=%R
    { time "$@" </dev/null &>log; } 2>&1 || { cat log >&2 && return 1; }
}

# QEMU's guest has only an initramfs. It holds the shell and, for a build, the compiler with all that that opens.
make_initramfs() {
    local programs=(/bin/sh /bin/busybox) files=()
    if [[ $1 == gcc* ]]; then
        programs+=("$(command -v gcc)" "$(gcc -print-prog-name=cc1)" "$(command -v as)")
        mapfile -t files < <(gcc -O2 -M 1.c | grep -o '/[^ ]*')
    fi
    mapfile -t -O ${#files[@]} files < <({ ldd "${programs[@]}" 2>/dev/null || true; } | grep -o '\s/[^ ]*' | tr -d ' \t')
    rm -rf root && mkdir root && cp ./*.c root
    printf '%s\n' "${programs[@]}" "${files[@]}" | sort -u | xargs cp -L --parents -t root
    printf '#!/bin/sh\nexport PATH=/usr/bin\n%s && echo succeeded\n/bin/busybox poweroff -f\n' "$1" >root/init
    chmod +x root/init
    (cd root && find . | busybox cpio -o -H newc 2>/dev/null) >initramfs
}

qemu_seconds() {
    if ! command -v qemu-system-x86_64 >/dev/null || [[ ! -x /bin/busybox || ! -r $vmlinuz ]]; then
        echo skipped && return
    fi
    make_initramfs "$1"
    seconds qemu-system-x86_64 -accel tcg -cpu max -m 1024 -icount shift=auto,rr=record,rrfile=qemu.log \
        -nodefaults -nic none -display none -no-reboot -serial stdio \
        -kernel "$vmlinuz" -initrd initramfs -append 'console=ttyS0 quiet panic=-1'
    grep -q succeeded log || { cat log >&2 && return 1; }
}

median() {
    sort -n | sed -n 3p
}

printf '%-8s %8s %8s %8s %8s %8s\n' '' native record ratio replay QEMU
for row in boot=true 'build=gcc -O2 -c *.c'; do
    for _ in 1 2 3 4 5; do
        rm -rf recording cache
        native=$(seconds "$launcher" "$(command -v linux.uml)" -- /bin/sh sh -c "${row#*=}")
        record=$(seconds "$release/hindsight" record -o recording --kernel linux.uml -- sh -c "${row#*=}")
        rm -rf cache
        replay=$(seconds "$release/hindsight" replay recording)
        echo "$native $record $(awk "BEGIN { printf \"%.2f\", $record / $native }") $replay"
    done >rounds
    mapfile -t medians < <(for column in 1 2 3 4; do cut -d ' ' -f $column rounds | median; done)
    qemu=$(qemu_seconds "${row#*=}")
    printf '%-8s %8s %8s %8s %8s %8s\n' "${row%%=*}" "${medians[@]}" "$qemu"
done
