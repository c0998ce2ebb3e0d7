//! Running two objects on the same packets.
