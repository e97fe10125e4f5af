#!/usr/bin/env bash
# Checks that fuzz/, which is a workspace of its own, is formatted and compiles. It links nothing.
set -euo pipefail
cd "$(dirname "$0")/.."

# With the product's versions and its target directory, most dependencies are checked already.
cp Cargo.lock fuzz/Cargo.lock
cargo fmt --manifest-path fuzz/Cargo.toml --check
cargo clippy --manifest-path fuzz/Cargo.toml --target-dir "${CARGO_TARGET_DIR:-target}" \
    --all-targets --no-default-features -- -D warnings
