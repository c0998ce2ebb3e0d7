# Fails a pull request that makes a program larger, or that the oldest supported kernel rejects.
name: eBPF budget

on: pull_request

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4

      - name: Install the tools
        env:
          # Set this repository variable to the git address that you get ebpf-opt from.
          SOURCE: ${{ vars.EBPF_OPT_GIT }}
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends clang libbpf-dev libelf-dev qemu-system-x86
          cargo install --locked --git "$SOURCE" ebpf-opt-cli

      # Your own build. It leaves the objects in build/, and the kernel that you support in ci/.
      - name: Build
        run: make

      - name: Check
        run: >
          ebpf-opt check build/*.bpf.o --baseline ebpf-baseline.json
          --max-growth 2% --budget processed=800000
          --kernel-image ci/vmlinuz-6.1
          --format markdown >> "$GITHUB_STEP_SUMMARY"
