#!/usr/bin/env bash
# Runs the debugger tests with the gdb and the lldb of other Debian releases.
#
# Their packages come from the Debian mirror that apt is configured with, and are only unpacked,
# below the target directory. So this needs no root, and changes nothing on the system.
set -euo pipefail
cd "$(dirname "$0")/.."

keyring=/usr/share/keyrings/debian-archive-keyring.gpg
store=$(realpath -m "${CARGO_TARGET_DIR:-target}/debuggers")

die() {
    echo "${0##*/}: $*" >&2
    exit 2
}

find_mirror() {
    # shellcheck disable=SC2016 # apt fills in the field.
    apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' 'Identifier: Packages' | sed -n 1p
}

# Runs apt-get with lists, a cache and an empty set of installed packages that are the release's own.
# The system's hooks are left out, and its settings for reaching the mirror are kept.
private_apt() {
    apt-get --quiet=2 --config-file "$home/apt/apt.conf" "$@"
}

download() {
    local release=$1
    mkdir -p "$home"/apt/{lists/partial,cache/archives/partial,empty}
    touch "$home/apt/status"
    echo "deb [arch=amd64 signed-by=$keyring] $mirror $release main" >"$home/apt/sources.list"
    cat >"$home/apt/apt.conf" <<END
Dir::State "$home/apt";
Dir::State::status "$home/apt/status";
Dir::Cache "$home/apt/cache";
Dir::Etc::SourceList "$home/apt/sources.list";
Dir::Etc::SourceParts "$home/apt/empty";
Dir::Etc::Preferences "$home/apt/empty/none";
Dir::Etc::PreferencesParts "$home/apt/empty";
APT::Default-Release "";
APT::Sandbox::User "$(id -un)";
#clear APT::Update;
#clear DPkg;
END
    private_apt update --error-on=any || die "cannot read the package lists of $release"
    # Packages that the release has replaced since the last run.
    private_apt autoclean
    private_apt install --download-only --no-install-recommends --yes gdb lldb ||
        die "cannot download the debuggers of $release"
}

unpack() {
    local package packages=("$home"/apt/cache/archives/*.deb)
    [[ $(cat "$home/unpacked" 2>/dev/null) != "${packages[*]}" ]] || return 0
    rm -rf "$home/unpacked" "$home/root"
    for package in "${packages[@]}"; do dpkg-deb --extract "$package" "$home/root"; done
    echo "${packages[*]}" >"$home/unpacked"
}

# wrap NAME PROGRAM: makes a command that runs the program with its own release's libraries.
wrap() {
    local root=$home/root program
    local libraries=$root/usr/lib/x86_64-linux-gnu
    program=$(realpath "$2")
    mkdir -p "$home/bin"
    {
        echo '#!/usr/bin/env bash'
        printf 'export PYTHONHOME=%q GCONV_PATH=%q\n' "$root/usr" "$libraries/gconv"
        printf 'exec %q --library-path %q %q "$@"\n' "$libraries/ld-linux-x86-64.so.2" \
            "$libraries:${program%/*}/../lib" "$program"
    } >"$home/bin/$1"
    chmod +x "$home/bin/$1"
}

(($# > 0)) || die "usage: ${0##*/} RELEASE..."
[[ -r $keyring ]] || die "$keyring is missing; install debian-archive-keyring"
mirror=${MIRROR:-$(find_mirror)}
[[ $mirror ]] || die 'apt knows no Debian mirror; run apt-get update, or name one in MIRROR'

failed=()
for release; do
    [[ $release =~ ^[a-z]+$ ]] || die "$release is not the name of a Debian release"
    home=$store/$release
    download "$release"
    unpack
    wrap gdb "$home/root/usr/bin/gdb"
    wrap lldb "$home/root/usr/bin/lldb"
    echo "$release: $("$home/bin/gdb" --version | sed -n 1p), $("$home/bin/lldb" --version | sed -n 1p)"
    PATH=$home/bin:$PATH cargo test --locked --features slow-tests --test main gdb:: || failed+=("$release")
done
if ((${#failed[@]} > 0)); then
    echo "${0##*/}: the tests fail with the debuggers of: ${failed[*]}" >&2
    exit 1
fi
