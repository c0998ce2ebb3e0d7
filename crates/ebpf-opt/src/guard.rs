//! Heaps, unbounded loops and safe cancellation.
