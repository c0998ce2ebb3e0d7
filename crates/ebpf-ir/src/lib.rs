//! The object model, control-flow graph and analyses behind `ebpf-opt`.
