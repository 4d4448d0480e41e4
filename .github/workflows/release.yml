# Builds a wheel for each platform, tries it, and keeps it with the run. It publishes nothing.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-24.04, flags: --zig --compatibility manylinux2014 }
          - { runner: ubuntu-24.04-arm, flags: --zig --compatibility manylinux2014 }
          - { runner: macos-14, flags: "" }
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: { python-version: "3.12" }
      - run: rustup default 1.95.0
      - run: tools/wheel ${{ matrix.flags }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.runner }}
          path: target/wheels/*.whl
