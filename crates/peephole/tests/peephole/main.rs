//! Tests of the optimizer alone. Those that run or prove its output are in `ebpf-opt-oracle`.

mod cases;
mod objects;
