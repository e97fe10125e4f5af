# Copy this to .github/workflows/, and set two variables of the repository:
#   HINDSIGHT_SOURCE  the URL of Hindsight's git repository
#   RECORDING_KEYS    the age or SSH public keys of those who may open a recording, one on each line
name: Recorded tests

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      # Raise the number to upgrade.
      - uses: actions/cache@v4
        id: hindsight
        with:
          path: ~/.cargo/bin/hindsight
          key: hindsight-1

      - name: Install Hindsight
        if: steps.hindsight.outputs.cache-hit != 'true'
        env:
          SOURCE: ${{ vars.HINDSIGHT_SOURCE }}
        run: cargo install --locked --git "$SOURCE" hindsight

      - name: Test
        env:
          CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER: >-
            hindsight record --output-dir ${{ runner.temp }}/recordings --keep failed --timeout 5m --
        run: cargo test --no-fail-fast

      - name: Pack the failures
        if: ${{ !cancelled() }}
        env:
          KEYS: ${{ vars.RECORDING_KEYS }}
        run: |
          for each in "$RUNNER_TEMP"/recordings/*/; do
            [ -d "$each" ] || continue
            hindsight pack "$each" -o "${each%/}.pack" --debug-info --sources --encrypt-to "$KEYS"
          done

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: recordings
          path: ${{ runner.temp }}/recordings/*.pack
          if-no-files-found: ignore
          compression-level: 0
          retention-days: 7
