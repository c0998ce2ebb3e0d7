//! Turning tail calls into jumps.
