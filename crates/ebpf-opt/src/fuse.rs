//! Fusing a chain of programs into one.
