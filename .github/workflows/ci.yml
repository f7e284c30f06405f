name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 60
    steps:
      # Before the checkout, which is a git repository only if git is there.
      - run: apt-get update && apt-get install --yes ca-certificates git
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run

  windows:
    runs-on: windows-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        toolset: [host=x64, ClangCL] # MSVC, and clang-cl
    steps:
      - uses: actions/checkout@v4
      - run: vcpkg install openssl xxhash --triplet x64-windows
      - run: >
          cmake -S tests/platforms -B build -T "${{ matrix.toolset }}" -DKVCACHE_WITH_TIERS=ON
          "-DCMAKE_TOOLCHAIN_FILE=$env:VCPKG_INSTALLATION_ROOT/scripts/buildsystems/vcpkg.cmake"
      - run: cmake --build build --config Release --parallel
      - run: ctest --test-dir build --build-config Release --output-on-failure --no-tests=error

  macos:
    runs-on: macos-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: brew install openssl@3 xxhash
      - run: >
          cmake -S tests/platforms -B build -DCMAKE_BUILD_TYPE=Release -DKVCACHE_WITH_TIERS=ON
          -DOPENSSL_ROOT_DIR="$(brew --prefix openssl@3)"
      - run: cmake --build build --parallel 3
      - run: ctest --test-dir build --output-on-failure --no-tests=error
