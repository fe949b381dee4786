# Builds a model's engines on a runner with no GPU, then qualifies them on an RTX 4090.
# Copy it to .github/workflows/ and set two repository variables:
#   S1RT_GIT_URL     s1rt at a fixed commit, as https://HOST/OWNER/s1rt.git@COMMIT
#   S1RT_CHECKPOINT  a Hub id such as vllm-sr/Vela-2.0-0.8B, or a folder of this repository
name: Engines

# Not on pull requests, which would let a fork's code reach the self-hosted runner.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

env:
  S1RT_GIT_URL: ${{ vars.S1RT_GIT_URL }}
  S1RT_CHECKPOINT: ${{ vars.S1RT_CHECKPOINT }}

jobs:
  compile:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      # On the bundle's disk, so that the two share their files.
      S1RT_CACHE: ${{ github.workspace }}/.s1rt-cache
    steps:
      - uses: actions/checkout@v5
        with:
          lfs: true
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install s1rt
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "s1rt[cpu,rtx,export,verify] @ git+${S1RT_GIT_URL:?}"

      # s1rt finds its entries by their content, so any earlier cache is safe to start from.
      - uses: actions/cache/restore@v4
        id: cache
        with:
          path: ${{ env.S1RT_CACHE }}
          key: s1rt-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: s1rt-

      - name: Export, build and verify
        run: s1rt compile "$S1RT_CHECKPOINT" --output bundle --report report

      - name: Publish the summary
        if: ${{ !cancelled() && hashFiles('report/summary.md') != '' }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && hashFiles('report/summary.md') != '' }}
        with:
          name: report-cpu
          path: report
          overwrite: true
      - uses: actions/upload-artifact@v4
        with:
          name: bundle
          path: bundle
          overwrite: true
          compression-level: 0
          retention-days: 3

      # Also after a failed check, so that the next attempt repeats only what the fix changes.
      - name: Drop cache entries unused for a week
        if: ${{ !cancelled() }}
        run: |
          mkdir -p "$S1RT_CACHE"
          find "$S1RT_CACHE" -mindepth 2 -maxdepth 2 -type d -mtime +6 -exec rm -rf {} +
      - uses: actions/cache/save@v4
        if: ${{ !cancelled() && steps.cache.outcome == 'success' }}
        with:
          path: ${{ env.S1RT_CACHE }}
          key: ${{ steps.cache.outputs.cache-primary-key }}

  qualify:
    needs: compile
    runs-on: [self-hosted, linux, rtx4090]
    timeout-minutes: 60
    steps:
      - name: Clear what an earlier job left on this runner
        run: rm -rf venv bundle report release
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install s1rt, without PyTorch
        run: |
          python -m venv venv
          venv/bin/pip install "s1rt[cpu,rtx,verify] @ git+${S1RT_GIT_URL:?}"
          echo "$PWD/venv/bin" >> "$GITHUB_PATH"
      - uses: actions/download-artifact@v5
        with:
          name: bundle
          path: bundle

      - name: Verify the engines on the GPU
        run: s1rt verify bundle --backend tensorrt --report report

      - name: Publish the summary
        if: ${{ !cancelled() && hashFiles('report/summary.md') != '' }}
        run: cat report/summary.md >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() && hashFiles('report/summary.md') != '' }}
        with:
          name: report-gpu
          path: report
          overwrite: true

      # It reads the record that the GPU run left in the bundle, so a later job can repeat it with no GPU.
      - name: Require that these exact engines passed on a GPU
        run: s1rt verify bundle --backend cpu --mode fast --require-gpu
      - name: Keep only what serving needs
        run: s1rt slim bundle --backend tensorrt --output release
      - uses: actions/upload-artifact@v4
        with:
          name: release
          path: release
          overwrite: true
          compression-level: 0
