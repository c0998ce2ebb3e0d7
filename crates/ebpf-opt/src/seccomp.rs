//! Fusing a stack of seccomp filters into one.
