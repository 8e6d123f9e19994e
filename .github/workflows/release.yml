name: Release

on:
  push:
    branches: [main]
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95.0"

jobs:
  linux:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          # `cargo install --git` cannot fetch from a shallow clone.
          fetch-depth: 0
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/setup-node@v4
        with:
          node-version: 22
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: cargo xtask dist
      - run: cargo xtask install-check
      - uses: actions/upload-artifact@v4
        with:
          name: halfbyte-x86_64-linux
          path: target/dist
          if-no-files-found: error

  other-systems:
    strategy:
      fail-fast: false
      matrix:
        include:
          # The archive needs the glibc of its runner, 2.35. The wheel is built in a manylinux container.
          - { name: aarch64-linux, runner: ubuntu-22.04-arm }
          - { name: aarch64-macos, runner: macos-15 }
          - { name: x86_64-macos, runner: macos-15-intel }
          - { name: x86_64-windows, runner: windows-2025 }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    defaults:
      run:
        shell: bash
    steps:
      # Checkpoints and expected answers are compared byte for byte.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Build the archive
        env:
          SYSTEM: ${{ matrix.name }}
        run: |
          cargo build --locked --release
          binary=target/release/halfbyte
          if [ "$RUNNER_OS" = Windows ]; then binary+=.exe; fi
          folder="halfbyte-$("$binary" --version | cut -d ' ' -f 2)-$SYSTEM"
          mkdir -p "$folder" dist
          cp "$binary" README.md LICENSE "$folder"
          "$folder/halfbyte" run tests/checkpoints/qwen2-awq --temperature 0 "What is the capital of France?" | grep Paris
          if [ "$RUNNER_OS" = Windows ]; then 7z a "dist/$folder.zip" "$folder"; else tar -czf "dist/$folder.tar.gz" "$folder"; fi
      - name: Build the wheel
        uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: ${{ env.RUSTUP_TOOLCHAIN }}
          manylinux: "2_28"
          args: --release --manifest-path python/Cargo.toml --target-dir target/wheel --out dist
      - name: Install the wheel, and use it
        run: |
          python -m pip install --no-index dist/*.whl
          python tests/python/alone.py
      - uses: actions/upload-artifact@v4
        with:
          name: halfbyte-${{ matrix.name }}
          path: dist
          if-no-files-found: error
