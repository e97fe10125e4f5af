#!/usr/bin/env bash
# Runs ruff on all Python in the checkout, and mypy on that of the product and of the flight recorder's benchmark. Both come from PyPI.
set -euo pipefail
cd "$(dirname "$0")/.."

tools=${CARGO_TARGET_DIR:-target}/python
[[ -x $tools/bin/pip ]] || /usr/bin/python3 -m venv "$tools"
"$tools/bin/pip" install --quiet --disable-pip-version-check ruff==0.13.0 mypy==1.18.1 types-gdb==16.3.0.20250920
"$tools/bin/ruff" check --quiet --no-cache .
"$tools/bin/mypy" --no-error-summary --disallow-untyped-defs --cache-dir "$tools/mypy" gdb-bridge/src/*.py benches/flight/*.py
