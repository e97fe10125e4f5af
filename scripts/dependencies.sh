#!/usr/bin/env bash
# Makes sure that this machine has what a target of the Makefile needs. On Debian and Ubuntu it
# installs the missing packages, and elsewhere it lists them. It never installs Rust.
set -euo pipefail
cd "$(dirname "$0")/.."

fail() {
    printf '%s\n' "$@" >&2
    exit 1
}

has() {
    command -v "$1" >/dev/null
}

has_header() {
    gcc -E -include "$1" -x c /dev/null >/dev/null 2>&1
}

# Debian keeps the server in sbin, which an ordinary user's PATH lacks.
has_apache() {
    PATH=$PATH:/usr/sbin has apache2 || PATH=$PATH:/usr/sbin has httpd
}

# need PACKAGE TEST...: the package is missing unless the test succeeds.
need() {
    "${@:2}" || missing+=("$1")
}

find_missing() {
    missing=()
    need gcc has gcc
    need libc6-dev has_header stdio.h
    if [[ $target == demo || $target == test || $target == bench || $target == soak ]]; then
        need gdb has gdb
        # Not the apache2 package, which would start a server on port 80.
        need apache2-bin has_apache
        need apache2-utils has ab
        need apache2-dev has apxs
        need libapr1-dev has apr-1-config
    fi
    if [[ $target == test ]]; then
        need g++ has g++
        need liblmdb-dev has_header lmdb.h
        need libsqlite3-dev has_header sqlite3.h
        need libjemalloc-dev has_header jemalloc/jemalloc.h
        need musl-tools has musl-gcc
        need lcov has genhtml
        need clang has clang
        need shellcheck has shellcheck
        need bsdutils has script
        need nano has nano
        need openssh-client has ssh-keygen
        need lldb has lldb
        need curl has curl
        need sqlite3 has sqlite3
        need python3 test -x /usr/bin/python3
        need python3-venv /usr/bin/python3 -c 'import ensurepip' 2>/dev/null
    fi
    if [[ $target == slurm ]]; then
        PATH=$PATH:/usr/sbin
        need munge has munged
        need slurmctld has slurmctld
        need slurmd has slurmd
        need slurm-client has sbatch
        need iproute2 has ip
    fi
    if [[ $target == kernel ]]; then
        PATH=$PATH:/usr/sbin
        need user-mode-linux has linux.uml
        need kmod has modprobe
        need iproute2 has ip
        need strace has strace
        need bubblewrap has bwrap
    fi
    if [[ $target == races ]]; then need default-jdk-headless has javac; fi
    if [[ $target == page ]]; then need chromium has "${CHROMIUM:-chromium}"; fi
    if [[ $target == soak || $target == bench ]]; then need procps has ps; fi
    if [[ $target == package ]]; then
        need gdb has gdb
        need dpkg-dev has dpkg-shlibdeps
    fi
    if [[ $target == qemu ]]; then
        need qemu-system-x86 has qemu-system-x86_64
        need busybox-static test -e /usr/share/doc/busybox-static
    fi
    if [[ $target == fuzz ]]; then
        need g++ has g++
        has cargo-fuzz || fail 'make fuzz needs cargo-fuzz.' 'Run: cargo install --locked cargo-fuzz'
    fi
    if [[ $target == recipes ]]; then
        need gdb has gdb
        need cmake has cmake
        need python3-pytest has pytest
        need systemd has systemd-analyze
        has actionlint || fail 'make recipes needs actionlint.' 'See https://github.com/rhysd/actionlint'
        has cargo-nextest || fail 'make recipes needs nextest.' 'Run: cargo install --locked cargo-nextest'
    fi
    if [[ $target == test || $target == bench ]]; then need gzip has gzip; fi
    if [[ $target == bench ]]; then
        local program
        for program in bzip2 zstd sqlite3 python3 lua5.4 luajit valgrind git pigz g++; do
            need "$program" has "$program"
        done
        need perl perl -MTime::HiRes -e 1 2>/dev/null
        need util-linux has setpriv
        # Not redis-server, which would start a service: the tools include the same program.
        # Nor nginx, whose packages all start a server on port 80.
        need redis-tools has redis-benchmark
        need python3-pytest-xdist /usr/bin/python3 -c 'import xdist' 2>/dev/null
        need user-mode-linux has linux.uml
        need xz-utils has xz
        need nodejs has node
        need default-jdk-headless has javac
    fi
}

check_rust() {
    local wanted found remedy
    wanted=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)
    if has rustup; then
        remedy='Run: rustup update stable && rustup default stable'
    elif [[ -x ${CARGO_HOME:-${HOME:-}/.cargo}/bin/rustup ]]; then
        remedy="Put ${CARGO_HOME:-$HOME/.cargo}/bin at the front of your PATH."
    else
        remedy="Install it as https://rustup.rs says, then open a new shell:
    curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs | sh"
    fi
    if ! has cargo || ! found=$(rustc --version 2>/dev/null | cut -d ' ' -f 2); then
        fail "Hindsight needs Rust $wanted or newer, and there is none on the PATH." "$remedy"
    fi
    if ! printf '%s\n' "$wanted" "$found" | sort --check=quiet --version-sort; then
        fail "Hindsight needs Rust $wanted or newer, and this is $found." "$remedy"
    fi
    if [[ $target == test ]] && ! { cargo fmt --version && cargo clippy --version; } &>/dev/null; then
        fail 'The tests need rustfmt and clippy.' 'Run: rustup component add rustfmt clippy'
    fi
}

is_debian_or_ubuntu() {
    has apt-get && grep -Eqs '^ID(_LIKE)?=.*(debian|ubuntu)' /etc/os-release
}

install_missing() {
    local as_root=() install=(apt-get install --yes --no-install-recommends --no-remove)
    is_debian_or_ubuntu ||
        fail "make $target needs these, by their names in Debian: ${missing[*]}" \
            "Install your distribution's equivalents, and run it again."
    if ((EUID != 0)); then
        has sudo || fail "make $target needs some packages, and there is no sudo. As root, run:" \
            "    apt-get update && ${install[*]} ${missing[*]}"
        as_root=(sudo)
    fi
    echo "make $target needs some packages. Installing with ${as_root[*]:+sudo }apt-get: ${missing[*]}"
    # One unreachable third-party source fails the update, and need not stop the installation.
    "${as_root[@]}" apt-get update || echo 'Going on with the package lists as they are.' >&2
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive "${install[@]}" "${missing[@]}"
    find_missing
    ((${#missing[@]} == 0)) || fail "Installed, but still not usable: ${missing[*]}"
}

target=${1:-}
targets='build|demo|test|bench|kernel|races|recipes|page|slurm|package|soak|qemu|fuzz'
[[ $target =~ ^($targets)$ ]] || fail "usage: dependencies.sh $targets"
[[ $(uname -sm) == 'Linux x86_64' ]] || fail "Hindsight runs on x86-64 Linux, not on $(uname -sm)."
check_rust
find_missing
if ((${#missing[@]} > 0)); then install_missing; fi
