//! Fusing and comparing filters, judged by a plain interpreter and by live kernels.

mod fixtures;
mod generate;
mod hard;
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
mod kernel;
mod lists;
mod plain;
mod random;
mod reading;
mod rules;
mod support;
