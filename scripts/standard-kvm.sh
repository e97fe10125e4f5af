#!/usr/bin/env bash
# Runs integration tests on the kvm platform under the standard kvm_amd module, in QEMU.
# usage: standard-kvm.sh [FILTER...], each a part of the names of tests
set -euo pipefail
cd "$(dirname "$0")/.."

(($# > 0)) || set -- formats:: translator:: process:: assertions:: timeline::
# These compare with a native run, which QEMU gets wrong: it raises no SIMD exception, sets no resume
# flag, kills a program for a far return, and has the wrong flags after a fault in `seto`.
unfit=(--skip faulting_instructions_show_exact --skip memory_faults_show_exact --skip faults_are_exact
    --skip they_do_natively --skip it_does_natively --skip the_trap_flag_shows --skip signals_at_any_instruction
    --skip each_form_of_instruction)
program=$(cargo test --locked --features slow-tests --no-run --test main --message-format json-render-diagnostics |
    sed -n '/"kind":\["test"\]/ s/.*"executable":"\([^"]*\)".*/\1/p')
status=0
for filter in "$@"; do
    HINDSIGHT_TEST_PLATFORMS=kvm scripts/in-qemu.sh --timeout=7200 -- "$program" "${unfit[@]}" "$filter" || status=1
done
exit "$status"
