name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        include:
          - {script: run, python: "3.11"}
          - {script: oldest, python: "3.10"}
    container: python:${{ matrix.python }}-bookworm  # .ci/programs installs Debian's packages
    timeout-minutes: 40
    env:
      # Without this, pip takes torch's build for GPUs, which is several gigabytes.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'  # the checkout belongs to another user
      - run: .ci/${{ matrix.script }}
