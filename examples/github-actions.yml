# Builds a model's engines on a runner with no GPU. On an RTX 4090, it qualifies them, scores the model,
# compares it with the one in service, and pushes it. Copy it to .github/workflows/, and set these variables:
#   S1RT_GIT_URL     s1rt at a fixed commit, as https://HOST/OWNER/s1rt.git@COMMIT
#   S1RT_CHECKPOINT  a Hub id such as vllm-sr/Vela-2.0-0.8B, or a folder of this repository
#   S1RT_STORE       where to push, such as s3://BUCKET/PATH; the GPU runner needs credentials for it
#   S1RT_LABELLED    the path of a JSON Lines file of labelled requests on the GPU runner
#   S1RT_IN_SERVICE  optional: the reference of the bundle that you serve, to compare with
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
  S1RT_STORE: ${{ vars.S1RT_STORE }}
  S1RT_LABELLED: ${{ vars.S1RT_LABELLED }}
  S1RT_IN_SERVICE: ${{ vars.S1RT_IN_SERVICE }}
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
        run: rm -rf "$S1RT_CACHE" bundle release report evaluation comparison gates.log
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
          .venv/bin/pip install -c constraints.txt '.[cpu,rtx,verify,eval,s3]'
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

      # The log, report.html and report.json quote the requests, so they stay on the runner.
      - name: Score the model against the labels
        run: |
          s1rt eval bundle "$S1RT_LABELLED" --backend tensorrt --min accuracy=0.9 \
            --report evaluation > gates.log 2>&1 || { echo "See gates.log on the runner."; exit 1; }
      - name: Compare with the model in service
        if: ${{ env.S1RT_IN_SERVICE != '' }}
        run: |
          s1rt compare "$S1RT_IN_SERVICE" bundle "$S1RT_LABELLED" --backend tensorrt --max-changed 0.02 \
            --report comparison >> gates.log 2>&1 || { echo "See gates.log on the runner."; exit 1; }
      - name: Publish the scores
        if: ${{ !cancelled() && hashFiles('evaluation/summary.md') != '' }}
        run: cat ./{evaluation,comparison}/summary.md 2> /dev/null >> "$GITHUB_STEP_SUMMARY" || true
      - uses: actions/upload-artifact@v7
        if: ${{ !cancelled() && hashFiles('evaluation/summary.md') != '' }}
        with:
          name: scores
          path: |
            evaluation/summary.md
            evaluation/junit.xml
            comparison/summary.md
            comparison/junit.xml
          overwrite: true
          retention-days: 14

      - name: Push what serving needs
        run: |
          s1rt slim bundle --backend tensorrt --output release
          s1rt push release "$S1RT_STORE" > reference.txt
          echo "Serve \`$(cat reference.txt)\`" >> "$GITHUB_STEP_SUMMARY"
