# A tag such as v0.1.0 publishes the static executables as a release.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    container: rust:bookworm
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4

      - name: Build
        run: scripts/build-static dist

      - name: Check that it is the tag's version, and works
        run: |
          tar -xf dist/*.tar.gz -C /usr/local
          [ "$(ebpf-opt --version)" = "ebpf-opt ${GITHUB_REF_NAME#v}" ]
          ebpf-opt-strip -g fixtures/packed.o -o stripped.o
          [ "$(wc -c <stripped.o)" -lt "$(wc -c <fixtures/packed.o)" ]

      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: dist/*.tar.gz
          if-no-files-found: error

  publish:
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true

      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum -- *.tar.gz >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" ./*.tar.gz SHA256SUMS --repo "$GITHUB_REPOSITORY" \
            --verify-tag --notes "CHANGELOG.md has the changes and the upgrade steps."
