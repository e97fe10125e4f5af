#!/usr/bin/env bash
# Builds hindsight_VERSION_amd64.deb in DIRECTORY from a ready binary, and prints its path.
set -euo pipefail
umask 022

if (($# != 2)); then
    echo 'usage: deb.sh HINDSIGHT DIRECTORY' >&2
    exit 2
fi
hindsight=$(realpath "$1") directory=$(realpath -m "$2")
cd "$(dirname "$0")/.."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/debian/hindsight
documents=usr/share/doc/hindsight
version=$("$hindsight" --version | cut -d ' ' -f 2)

# put PATH: standard input becomes that file of the package.
put() {
    mkdir -p "$(dirname "$root/$1")"
    cat >"$root/$1"
}

copyright() {
    cat <<'END'
Format: https://www.debian.org/doc/packaging-manuals/copyright-format/1.0/
Upstream-Name: Hindsight

Files: *
Copyright: the Hindsight authors
License: MIT or Apache-2.0
Comment: The licences of the crates in the binary are in third-party.gz.

License: Apache-2.0
 See /usr/share/common-licenses/Apache-2.0.

License: MIT
END
    sed '1,2d; s/^$/./; s/^/ /' LICENSE-MIT
}

# The notices of the crates that are linked in, which their licences ask to go with the binary.
third_party() {
    local name number file
    cargo tree --locked --edges normal,no-proc-macro --prefix none --format '{p} {l}' | grep -v ' (.*/.*)' |
        sed 's/ (\*)$//' | sort -u | while read -r name number licence; do
        printf '\n======== %s %s: %s\n' "$name" "$number" "$licence"
        for file in "${CARGO_HOME:-$HOME/.cargo}"/registry/src/*/"$name-${number#v}"/{,zstd/}{LICEN[CS]E,NOTICE}*; do
            if [[ -f $file ]]; then printf '\n%s\n' "$(<"$file")"; fi
        done
    done
}

# dpkg-shlibdeps works only in what looks like a source package.
libraries() {
    mkdir "$root/DEBIAN"
    touch "$work/debian/control"
    (cd "$work" && dpkg-shlibdeps -O "$root/usr/bin/hindsight") | sed 's/^shlibs:Depends=//'
}

install -D --strip "$hindsight" "$root/usr/bin/hindsight"
put usr/include/vassert.h <vassert-guest/include/vassert.h
"$hindsight" man | gzip -9n | put usr/share/man/man1/hindsight.1.gz
"$hindsight" completions bash | put usr/share/bash-completion/completions/hindsight
"$hindsight" completions zsh | put usr/share/zsh/vendor-completions/_hindsight
"$hindsight" completions fish | put usr/share/fish/vendor_completions.d/hindsight.fish
copyright | put "$documents/copyright"
third_party | gzip -9n | put "$documents/third-party.gz"
# With the examples, which the pages link to.
while read -r page; do put "$documents/$page" <"$page"; done < <(
    find README.md CONTRIBUTING.md docs examples \( -name build -o -name target \) -prune -o -type f -print
)

depends=$(libraries)
size=$(du -sk "$root" | cut -f 1)
(cd "$root" && find usr -type f -print0 | sort -z | xargs -0 md5sum) | put DEBIAN/md5sums
put DEBIAN/control <<END
Package: hindsight
Version: $version
Architecture: amd64
Maintainer: ${DEBFULLNAME:-the Hindsight authors}${DEBEMAIL:+ <$DEBEMAIL>}
Installed-Size: $size
Depends: $depends
Recommends: gdb
Suggests: curl
Section: devel
Priority: optional
Description: record Linux programs, and replay them with assertions and in gdb
 Hindsight records an unmodified program with all its processes and threads,
 and replays it instruction for instruction. Replay evaluates assertions that
 cost nothing while recording, and lets gdb run backward.
END

mkdir -p "$directory"
package=$directory/hindsight_${version}_amd64.deb
dpkg-deb --root-owner-group -Zxz --build "$root" "$package" >&2
echo "$package"
