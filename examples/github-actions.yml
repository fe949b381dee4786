# Builds a model's engines on a runner with no GPU. On an RTX 4090, it qualifies them, and compares the
# model with the last release. Copy it to .github/workflows/ and set these repository variables:
#   S1RT_GIT_URL     s1rt at a fixed commit, as https://HOST/OWNER/s1rt.git@COMMIT
#   S1RT_CHECKPOINT  a Hub id such as vllm-sr/Vela-2.0-0.8B, or a folder of this repository
#   S1RT_TRAFFIC     optional: the path of a JSON Lines file of requests on the GPU runner, to compare on
name: Engines

# Not on pull requests, which would let a fork's code reach the self-hosted runner.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

# One run at a time, so that the next one's cache does not evict a bundle that waits for the GPU.
concurrency: engines

env:
  S1RT_GIT_URL: ${{ vars.S1RT_GIT_URL }}
  S1RT_CHECKPOINT: ${{ vars.S1RT_CHECKPOINT }}
  S1RT_TRAFFIC: ${{ vars.S1RT_TRAFFIC }}
  S1RT_CACHE: .s1rt-cache
  # The bundle is too large for the artifact allowance, so it reaches the second job in GitHub's cache.
  CACHED_PATHS: |
    .s1rt-cache
    bundle

jobs:
  compile:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    outputs:
      cache-key: ${{ steps.cache.outputs.cache-primary-key }}
    steps:
      - uses: actions/checkout@v7
        with:
          lfs: true
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Install s1rt
        run: |
          : "${S1RT_GIT_URL:?set this repository variable}"
          git clone --quiet "${S1RT_GIT_URL%@*}" "$RUNNER_TEMP/s1rt"
          cd "$RUNNER_TEMP/s1rt"
          git checkout --quiet "${S1RT_GIT_URL##*@}"
          pip install -c constraints.txt --index-url https://download.pytorch.org/whl/cpu torch
          pip install -c constraints.txt '.[cpu,rtx,export,verify]'

      # s1rt finds its entries by their content, so any earlier cache is safe to start from.
      - uses: actions/cache/restore@v6
        id: cache
        with:
          path: ${{ env.CACHED_PATHS }}
          key: s1rt-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: s1rt-
      - name: Drop the earlier bundle, and note the time
        run: |
          rm -rf bundle
          touch "$RUNNER_TEMP/started"

      - name: Export, build and verify
        run: s1rt compile "$S1RT_CHECKPOINT" --output bundle --report report

      - name: Publish the summary
        if: ${{ !cancelled() && hashFiles('report/summary.md') != '' }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() && hashFiles('report/summary.md') != '' }}
        with:
          name: report-cpu
          path: |
            report
            !report/polygraphy
          overwrite: true
          retention-days: 14

      # Also after a failed check, so that the next attempt repeats only what the fix changes.
      - name: Drop the cache entries that this run did not use, and those that the bundle repeats
        if: ${{ !cancelled() && steps.cache.outcome == 'success' }}
        run: |
          mkdir -p "$S1RT_CACHE"
          find "$S1RT_CACHE" -mindepth 2 -maxdepth 2 -type d ! -newer "$RUNNER_TEMP/started" -exec rm -rf {} +
          rm -rf "$S1RT_CACHE/graphs" "$S1RT_CACHE/engines"
      - uses: actions/cache/save@v6
        if: ${{ !cancelled() && steps.cache.outcome == 'success' }}
        with:
          path: ${{ env.CACHED_PATHS }}
          key: ${{ steps.cache.outputs.cache-primary-key }}

  qualify:
    needs: compile
    runs-on: [self-hosted, linux, rtx4090]
    timeout-minutes: 60
    steps:
      - name: Clear what an earlier job left on this runner
        run: rm -rf "$S1RT_CACHE" bundle report comparison comparison.log
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
      - name: Install s1rt, without PyTorch
        run: |
          : "${S1RT_GIT_URL:?set this repository variable}"
          git clone --quiet "${S1RT_GIT_URL%@*}" "$RUNNER_TEMP/s1rt"
          cd "$RUNNER_TEMP/s1rt"
          git checkout --quiet "${S1RT_GIT_URL##*@}"
          python -m venv .venv
          .venv/bin/pip install -c constraints.txt '.[cpu,rtx,verify,eval]'
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - uses: actions/cache/restore@v6
        with:
          path: ${{ env.CACHED_PATHS }}
          key: ${{ needs.compile.outputs.cache-key }}
          fail-on-cache-miss: true

      - name: Verify the engines on the GPU
        run: s1rt verify bundle --backend tensorrt --report report

      - name: Publish the summary
        if: ${{ !cancelled() && hashFiles('report/summary.md') != '' }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() && hashFiles('report/summary.md') != '' }}
        with:
          name: report-gpu
          path: |
            report
            !report/polygraphy
          overwrite: true
          retention-days: 14

      # It reads the record that the GPU run left in the bundle, so a later job can repeat it with no GPU.
      - name: Require that these exact engines passed on a GPU
        run: s1rt verify bundle --backend cpu --require-gpu

      - name: Compare with the last release
        if: ${{ env.S1RT_TRAFFIC != '' }}
        run: |
          release="$HOME/s1rt-releases/$GITHUB_REPOSITORY"
          if [ ! -d "$release" ]; then echo "::notice::There is no release to compare with yet."; exit; fi
          s1rt compare "$release" bundle "$S1RT_TRAFFIC" --backend tensorrt --max-changed 0.02 \
            --report comparison > comparison.log 2>&1 || { echo "See comparison.log on the runner."; exit 1; }
      # The log, report.html and report.json quote the traffic, so they stay on the runner.
      - name: Publish the comparison
        if: ${{ !cancelled() && hashFiles('comparison/summary.md') != '' }}
        run: cat comparison/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() && hashFiles('comparison/summary.md') != '' }}
        with:
          name: comparison
          path: |
            comparison/summary.md
            comparison/junit.xml
          overwrite: true
          retention-days: 14

      - name: Keep what serving needs on this runner, in place of the last release
        run: s1rt slim bundle --backend tensorrt --output "$HOME/s1rt-releases/$GITHUB_REPOSITORY"
