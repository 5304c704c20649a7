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
    container: python:3.11-bookworm  # .ci/programs installs Debian's packages
    timeout-minutes: 40
    env:
      # Without this, pip takes torch's build for GPUs, and the stand-in device needs the CPU's.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'  # the checkout belongs to another user
      - run: .ci/run
