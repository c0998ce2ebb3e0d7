# shellcheck shell=bash
# What each step begins with. It is not executable, so .ci/run passes it by.
set -euo pipefail
cd "$(dirname "$0")/../.."
PATH=$PATH:/usr/sbin
EBPF_OPT=$(realpath -m "${EBPF_OPT:-target/debug/ebpf-opt}")

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Runs a function with devices and a BPF file system of its own.
isolated() {
    local setup
    setup="mount -t bpf bpf /sys/fs/bpf; $(declare -p work plain EBPF_OPT; declare -f)"
    unshare --mount --net bash -euo pipefail -c "$setup; $1"
}

# These builds run for a moment only, so they are unoptimized, and share their dependencies.
plain=$PWD/target/plain
plainly() {
    env --unset CARGO_PROFILE_DEV_CODEGEN_UNITS CARGO_TARGET_DIR="$plain" CARGO_INCREMENTAL=0 \
        CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=false "$@"
}

# A workspace in this folder takes the versions that the product is tested with, where it can.
start_from_our_versions() {
    [ "$1/Cargo.lock" -nt Cargo.lock ] || cp Cargo.lock "$1"
}

build_examples() {
    start_from_our_versions examples
    # Clippy stands in for rustc, so that one build also lints them.
    RUSTC_WORKSPACE_WRAPPER=clippy-driver CLIPPY_ARGS=-Dwarnings \
        plainly cargo build --quiet --manifest-path examples/Cargo.toml
}

need_kernels() {
    export EBPF_OPT_KERNELS=${EBPF_OPT_KERNELS:-$PWD/target/kernels}
    scripts/need qemu-system-x86
    scripts/get-kernels "$EBPF_OPT_KERNELS" "$@"
}

need_go() {
    command -v go >/dev/null || {
        echo "go is not on PATH: install Go 1.24 or later, which is newer than Debian 12's" >&2
        exit 1
    }
    # Without cgo, optimization and DWARF, a cold build is much shorter.
    export CGO_ENABLED=0 GOFLAGS="-buildvcs=false '-gcflags=all=-N -l -dwarf=false'"
}
