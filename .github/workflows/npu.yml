# The test suite on a real NPU. This has not yet run on hardware; docs/hardware.md has the set-up.
name: NPU

# Not on pull requests, which would let anyone run code on the runner.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: npu

jobs:
  test:
    name: Doctor and tests on Ascend
    # Without a runner the job would wait in the queue for a day.
    if: vars.NPU_PYTHON != ''
    runs-on: [self-hosted, linux, ascend]
    timeout-minutes: 180
    env:
      PYTHON: ${{ vars.NPU_PYTHON }}
      CANN_SET_ENV: ${{ vars.CANN_SET_ENV || '/usr/local/Ascend/cann/set_env.sh' }}
      TORCH_NPU_FALLBACK_CPU_DISABLE: "1"
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false

      - name: Install the CPU builds, or vLLM brings those for CUDA
        if: vars.CPU_INDEX != ''
        env:
          CPU_INDEX: ${{ vars.CPU_INDEX }}
        run: |
          "$PYTHON" -m pip install --index-url "$CPU_INDEX" \
            torch==2.14.0 torchvision==0.29.2 torchaudio==2.11.1 torchcodec

      - name: Install the plugin
        id: install
        run: |
          mkdir -p build/reports
          "$PYTHON" -m pip install --editable '.[npu,dev]'

      - name: Doctor
        timeout-minutes: 30
        run: |
          # shellcheck source=/dev/null
          source "$CANN_SET_ENV"
          "$PYTHON" -m vllm_ascend_mtp.cli doctor --json | tee build/reports/doctor.json
        shell: bash

      - name: Tests
        if: ${{ !cancelled() && steps.install.outcome == 'success' }}
        run: |
          # shellcheck source=/dev/null
          source "$CANN_SET_ENV"
          make test-npu PYTEST_FLAGS=--junitxml=build/reports/junit.xml
        shell: bash

      - name: Keep the reports
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: npu-reports
          path: build/reports
